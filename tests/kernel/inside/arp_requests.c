/*
 * usage: arp_requests INTERFACE TARGET FIRST COUNT STEP made-up|own
 *
 * Broadcasts an ARP request for TARGET from each of COUNT senders, whose IPv4 addresses count up from FIRST by STEP.
 * With "own", each request has the interface's hardware address. With "made-up", each sender has a GID of its own,
 * which ends like the interface's, so that the SA gives the interface's LID for it.
 */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/ethernet.h>
#include <net/if_arp.h>
#include <netpacket/packet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HARDWARE_SIZE 20
#define MADE_UP_PART 14

/* struct sockaddr_ll declares room for only 8 bytes of address. */
union link_address {
	struct sockaddr_ll ll;
	unsigned char bytes[sizeof(struct sockaddr_ll) + HARDWARE_SIZE];
};

struct request {
	struct arphdr header;
	unsigned char sender_hardware[HARDWARE_SIZE];
	uint32_t sender;
	unsigned char target_hardware[HARDWARE_SIZE];
	uint32_t target;
};

int main(int argc, char **argv)
{
	struct request request = {
		.header = { htons(ARPHRD_INFINIBAND), htons(ETH_P_IP), HARDWARE_SIZE, 4, htons(ARPOP_REQUEST) },
	};
	int packets = socket(AF_PACKET, SOCK_DGRAM, 0);
	union link_address everyone = { 0 };
	size_t size = sizeof(everyone.ll) - sizeof(everyone.ll.sll_addr) + HARDWARE_SIZE;
	struct ifaddrs *each;

	if (argc != 7 || getifaddrs(&each))
		return 2;
	while (each && (strcmp(each->ifa_name, argv[1]) || !each->ifa_addr || each->ifa_addr->sa_family != AF_PACKET))
		each = each->ifa_next;
	if (!each)
		return 2;
	memcpy(&everyone, each->ifa_broadaddr, size);
	everyone.ll.sll_protocol = htons(ETH_P_ARP);
	memcpy(request.sender_hardware, (char *)each->ifa_addr + size - HARDWARE_SIZE, HARDWARE_SIZE);
	request.target = inet_addr(argv[2]);

	for (int i = 0; i < atoi(argv[4]); i++) {
		request.sender = htonl(ntohl(inet_addr(argv[3])) + i * atoi(argv[5]));
		if (!strcmp(argv[6], "made-up"))
			memcpy(request.sender_hardware + MADE_UP_PART, &request.sender, sizeof(request.sender));
		if (sendto(packets, &request, sizeof(request), 0, (struct sockaddr *)&everyone, size) < 0) {
			perror("sendto");
			return 1;
		}
		if (i % 32 == 31) /* The receivers share our processor, and their rings must not overflow. */
			usleep(500);
	}
	return 0;
}
