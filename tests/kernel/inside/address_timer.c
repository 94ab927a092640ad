/*
 * usage: address_timer FIRST COUNT AT_ONCE
 *
 * Calls rdma_resolve_addr for COUNT IPv4 addresses from FIRST on, as AT_ONCE ranks would, each with the usual timeout.
 * It prints how many it resolved, and how long that took.
 */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define TIMEOUT_MS 2000

static double seconds_now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		return 2;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	int count = atoi(argv[2]), at_once = atoi(argv[3]), started = 0, resolved = 0;
	double begun = seconds_now();

	for (int ended = 0; ended < count; ended++) {
		struct rdma_cm_event *event;
		struct rdma_cm_id *id;

		for (; started < count && started - ended < at_once; started++) {
			struct sockaddr_in peer = { AF_INET, 0, { htonl(ntohl(inet_addr(argv[1])) + started) } };

			if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) ||
			    rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, TIMEOUT_MS))
				abort();
		}
		if (rdma_get_cm_event(channel, &event))
			abort();
		resolved += event->event == RDMA_CM_EVENT_ADDR_RESOLVED;
		id = event->id;
		rdma_ack_cm_event(event);
		rdma_destroy_id(id);
	}
	printf("{\"resolved\": %d, \"seconds\": %f}\n", resolved, seconds_now() - begun);
	return 0;
}
