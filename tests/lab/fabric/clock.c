/*
 * Preloaded on each host, so that tests/lab/clock.py can move its steady clocks forward. The file $LAB_CLOCK holds the
 * nanoseconds skipped so far. Waits that end at a time on those clocks are moved back by as much, for the kernel's sake.
 * SIGURG interrupts a wait, so that the program looks at the clock again.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define NEXT(name) static typeof(name) *next; if (!next) next = dlsym(RTLD_NEXT, #name)
#define NS 1000000000LL
#define LONGEST_UPTIME_S 1000000000 /* any later time is a date */

static int64_t nothing;
static volatile int64_t *skipped = &nothing;

static void wake(int number) {}

__attribute__((constructor)) static void map_file(void)
{
	const char *path = getenv("LAB_CLOCK");
	int fd = path ? open(path, O_RDONLY) : -1;
	if (fd >= 0) {
		skipped = mmap(NULL, sizeof *skipped, PROT_READ, MAP_SHARED, fd, 0);
		close(fd);
		signal(SIGURG, wake);
	}
}

static struct timespec shifted(clockid_t clock, const struct timespec *time, int64_t by_ns)
{
	if (clock != CLOCK_MONOTONIC && clock != CLOCK_BOOTTIME)
		return *time;
	int64_t ns = time->tv_sec * NS + time->tv_nsec + by_ns;
	return ns < 0 ? (struct timespec){} : (struct timespec){ ns / NS, ns % NS };
}

static struct timespec for_kernel(clockid_t clock, const struct timespec *end) { return shifted(clock, end, -*skipped); }

int clock_gettime(clockid_t clock, struct timespec *now)
{
	NEXT(clock_gettime);
	int failed = next(clock, now);
	if (!failed)
		*now = shifted(clock, now, *skipped);
	return failed;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *end, struct timespec *left)
{
	NEXT(clock_nanosleep);
	struct timespec moved = flags & TIMER_ABSTIME ? for_kernel(clock, end) : *end;
	return next(clock, flags, &moved, left);
}

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *end)
{
	NEXT(sem_clockwait);
	struct timespec moved = for_kernel(clock, end);
	return next(semaphore, clock, &moved);
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *end)
{
	clockid_t clock = end->tv_sec < LONGEST_UPTIME_S ? CLOCK_MONOTONIC : CLOCK_REALTIME;
	struct timespec moved = for_kernel(clock, end);
	return pthread_cond_clockwait(condition, mutex, clock, &moved);
}
