/*
 * Closed-loop ACM clients: each has one RESOLVE in flight, as librdmacm does.
 * usage: load unix:PATH|tcp:PORT CLIENTS REQUESTS_EACH SOURCE_IP|- FIRST_DEST_IP DESTS STRIDE
 * Client c asks for destination (c * STRIDE + i) % DESTS in its i-th request.
 * Prints one JSON object. A reply counts as good only if its path leads to the
 * GID that tests/lab/fabric/nodes.py gives that address.
 */
#include <arpa/inet.h>
#include <endian.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define LONGEST_WAIT_MS 330000 /* longer than acmd may wait for a table */

struct entry { uint32_t flags; uint16_t type, reserved; uint8_t info[64]; };
struct message { uint8_t version, opcode, status, data[3]; uint16_t length; uint64_t tid; struct entry entries[8]; };
struct client { int fd; long sent; uint32_t dest; double sent_at; };

static uint32_t source, first_dest;
static long dests, stride;

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static int dial(const char *target)
{
	struct sockaddr_un local = { .sun_family = AF_UNIX };
	struct sockaddr_in tcp = { AF_INET, htons(atoi(target + 4)), { htonl(INADDR_LOOPBACK) } };
	struct timeval patience = { 10 };
	int is_unix = target[0] == 'u', fd = socket(is_unix ? AF_UNIX : AF_INET, SOCK_STREAM, 0);

	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
	snprintf(local.sun_path, sizeof local.sun_path, "%s", target + 5);
	if (is_unix ? connect(fd, (void *)&local, sizeof local) : connect(fd, (void *)&tcp, sizeof tcp)) {
		close(fd);
		return -1;
	}
	return fd;
}

static int ask(struct client *client, long index)
{
	struct message request = { .version = 1, .opcode = 1 };
	struct entry *entry = request.entries;

	if (source) {
		*entry = (struct entry){ .flags = 1, .type = 2 };
		memcpy(entry++->info, &source, 4);
	}
	client->dest = first_dest + (index * stride + client->sent++) % dests;
	*entry = (struct entry){ .flags = 2, .type = 2 };
	memcpy(entry++->info, &(uint32_t){ htonl(client->dest) }, 4);
	request.length = (char *)entry - (char *)&request;
	client->sent_at = now();
	return send(client->fd, &request, request.length, MSG_NOSIGNAL) == request.length;
}

static int by_value(const void *a, const void *b) { return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b); }

int main(int argc, char **argv)
{
	if (argc != 8)
		return 2;
	long count = atol(argv[2]), each = atol(argv[3]), live = 0, good = 0, answered = 0;
	struct client *clients = calloc(count, sizeof *clients);
	float *latency = calloc(count * each + 1, sizeof *latency);
	struct epoll_event ready[256];
	struct rlimit files;
	int poller = epoll_create1(0);

	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	source = argv[4][0] == '-' ? 0 : inet_addr(argv[4]);
	first_dest = ntohl(inet_addr(argv[5]));
	dests = atol(argv[6]);
	stride = atol(argv[7]);

	double begun = now();
	for (long c = 0; c < count && (clients[c].fd = dial(argv[1])) >= 0; c++)
		epoll_ctl(poller, EPOLL_CTL_ADD, clients[c].fd, &(struct epoll_event){ EPOLLIN, { .u64 = c } });
	double connected = now();
	for (long c = 0; c < count; c++)
		live += clients[c].fd > 0 && ask(&clients[c], c);

	for (int n; live > 0 && (n = epoll_wait(poller, ready, 256, LONGEST_WAIT_MS)) > 0;)
		for (int i = 0; i < n; i++) {
			struct client *client = &clients[ready[i].data.u64];
			struct message reply;
			ssize_t size = recv(client->fd, &reply, sizeof reply, 0);
			if (size >= 16) {
				uint64_t guid = htobe64(0x0002c90300000001 + 2 * (client->dest & 0xffff));
				latency[answered++] = now() - client->sent_at;
				good += size == reply.length && size >= 88 && !reply.status &&
					!memcmp(reply.entries[0].info + 16, &guid, 8);
			}
			if (size < 16 || client->sent == each || !ask(client, ready[i].data.u64)) {
				epoll_ctl(poller, EPOLL_CTL_DEL, client->fd, NULL);
				live--;
			}
		}

	double seconds = now() - connected;
	qsort(latency, answered, sizeof *latency, by_value);
	printf("{\"asked\": %ld, \"good\": %ld, \"connect_s\": %.4f, \"seconds\": %.4f, \"per_s\": %.0f, "
	       "\"p50_us\": %.1f, \"p99_us\": %.1f}\n", count * each, good, connected - begun, seconds,
	       good / seconds, latency[answered / 2] * 1e6, latency[answered * 99 / 100] * 1e6);
	return 0;
}
