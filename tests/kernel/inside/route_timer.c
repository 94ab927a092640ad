/*
 * usage: route_timer AT_ONCE SOURCE FIRST PEERS ROUNDS TIMEOUT_MS SERVICE SERVICE_STEP
 *
 * Times rdma_resolve_route with stock librdmacm, with up to AT_ONCE routes under way. That is 1 for a blocking program.
 * SOURCE and FIRST are both IPv4 addresses or both GIDs. The PEERS destinations count up from FIRST, and each round
 * asks for all of them. The destination's port begins at SERVICE, and grows by SERVICE_STEP with each route.
 *
 * It resolves the addresses, prints {}, and waits for a line of input. It then resolves the routes, and prints how many
 * it found, how long they took, and the longest time for which one call blocked. That is timed only with all routes
 * at once, since reading the clock is slow in the guest.
 */
#include <arpa/inet.h>
#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

union address {
	struct sockaddr any;
	struct sockaddr_in ip;
	struct sockaddr_ib ib;
};

static struct rdma_event_channel *channel;

static double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static union address address(const char *text, int offset, int port)
{
	union address a;

	memset(&a, 0, sizeof(a));
	if (inet_pton(AF_INET, text, &a.ip.sin_addr)) {
		a.ip.sin_family = AF_INET;
		a.ip.sin_addr.s_addr = htonl(ntohl(a.ip.sin_addr.s_addr) + offset);
		a.ip.sin_port = htons(port);
	} else if (inet_pton(AF_INET6, text, &a.ib.sib_addr)) {
		a.ib.sib_family = AF_IB;
		a.ib.sib_addr.sib_addr16[7] = htons(ntohs(a.ib.sib_addr.sib_addr16[7]) + offset);
		a.ib.sib_pkey = 0xffff;
		a.ib.sib_sid = htobe64(RDMA_IB_IP_PS_TCP + port);
		a.ib.sib_sid_mask = ~0ull;
	}
	return a;
}

static int next_event_is_success(void)
{
	struct rdma_cm_event *event;
	int status;

	if (rdma_get_cm_event(channel, &event))
		abort();
	status = event->status;
	rdma_ack_cm_event(event);
	return !status;
}

int main(int argc, char **argv)
{
	if (argc != 9)
		return 2;
	int at_once = atoi(argv[1]), peers = atoi(argv[4]), count = peers * atoi(argv[5]);
	int timeout_ms = atoi(argv[6]), service = atoi(argv[7]), service_step = atoi(argv[8]), found = 0;
	struct rdma_cm_id **ids = calloc(count, sizeof(*ids));
	double started, longest_call = 0;

	setlinebuf(stdout);
	channel = rdma_create_event_channel();
	for (int i = 0; i < count; i++) {
		union address source = address(argv[2], 0, 0);
		union address destination = address(argv[3], i % peers, service + i * service_step);

		if (rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP) ||
		    rdma_resolve_addr(ids[i], &source.any, &destination.any, 5000) || !next_event_is_success())
			abort();
	}
	puts("{}");
	if (getchar() == EOF)
		return 1;

	started = now();
	for (int i = 0; i < count; i++) {
		double called = at_once == count ? now() : 0;

		if (i >= at_once)
			found += next_event_is_success();
		if (rdma_resolve_route(ids[i], timeout_ms))
			abort();
		if (at_once == count && now() - called > longest_call)
			longest_call = now() - called;
	}
	for (int i = 0; i < at_once; i++)
		found += next_event_is_success();
	printf("{\"found\": %d, \"seconds\": %f, \"longest_call_s\": %f}\n", found, now() - started, longest_call);
	return 0;
}
