/*
 * Preloaded on each host, so that tests/lab/clock.py can move its steady clocks forward. The file $LAB_CLOCK holds the
 * nanoseconds skipped so far. Waits that end at a time on those clocks are moved back by as much, for the kernel's sake.
 * SIGURG interrupts a wait, so that the program looks at the clock again.
 *
 * With $LAB_SLOWER, the clocks run that many times slower, so a busy machine looks quick to the program. A wait in the
 * kernel then ends early, and a program that looks at the clock waits again.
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
static int64_t slower = 1;

static void wake(int number) {}

__attribute__((constructor)) static void map_file(void)
{
	const char *path = getenv("LAB_CLOCK");
	if (getenv("LAB_SLOWER"))
		slower = atoi(getenv("LAB_SLOWER"));
	int fd = path ? open(path, O_RDONLY) : -1;
	if (fd >= 0) {
		skipped = mmap(NULL, sizeof *skipped, PROT_READ, MAP_SHARED, fd, 0);
		close(fd);
		signal(SIGURG, wake);
	}
}

static int is_steady(clockid_t clock) { return clock == CLOCK_MONOTONIC || clock == CLOCK_BOOTTIME; }

static int64_t to_ns(const struct timespec *time) { return time->tv_sec * NS + time->tv_nsec; }

static struct timespec from_ns(int64_t ns) { return ns < 0 ? (struct timespec){} : (struct timespec){ ns / NS, ns % NS }; }

/* How far the program's clock is ahead of the kernel's, which shows `real`. */
static int64_t lead_ns(const struct timespec *real) { return *skipped + to_ns(real) / slower - to_ns(real); }

static int real_time(clockid_t clock, struct timespec *now)
{
	NEXT(clock_gettime);
	return next(clock, now);
}

static struct timespec for_kernel(clockid_t clock, const struct timespec *end)
{
	struct timespec now;
	return is_steady(clock) && !real_time(clock, &now) ? from_ns(to_ns(end) - lead_ns(&now)) : *end;
}

int clock_gettime(clockid_t clock, struct timespec *now)
{
	int failed = real_time(clock, now);
	if (!failed && is_steady(clock))
		*now = from_ns(to_ns(now) + lead_ns(now));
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
