/*
 * A program that uses stock librdmacm, as a job would. Each line of input is answered with one of JSON.
 *
 *   info IP                        rdma_getaddrinfo
 *   source IP|none                 the source address of each later "info" and "route"
 *   follow resolve|set             rdma_resolve_addr with the first result of the last "info", and then
 *                                  rdma_resolve_route, or rdma_set_option with that result's route
 *   route IP PORT                  rdma_resolve_addr and rdma_resolve_route
 *   route-ib SGID DGID PKEY PORT   the same with AF_IB addresses
 *   routes SGID FIRST COUNT        as many AF_IB routes at once, to the ports from LID FIRST on
 *   rsocket IP FILE                rconnect with the route in FILE, and have a message sent back
 *   rserve IP                      listen with an rsocket, and from then on send each message back
 *   loop IP                        rdma_getaddrinfo without pause, until the next line arrives
 */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define TIMEOUT_MS 3000
#define SLOW_SA_TIMEOUT_MS 60000
#define MESSAGE_SIZE 40

static struct rdma_addrinfo *last_info;
static struct addrinfo *own;

static double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static void report(int error, double started, const void *dgid, int dlid, int slid, int sl, int pkey)
{
	char text[INET6_ADDRSTRLEN] = "";

	if (dgid)
		inet_ntop(AF_INET6, dgid, text, sizeof(text));
	printf("{\"errno\": %d, \"seconds\": %f, \"dgid\": \"%s\", \"dlid\": %d, \"slid\": %d, \"sl\": %d, \"pkey\": %d}\n",
	       error, now() - started, text, dlid, slid, sl, pkey);
}

static void report_failure(int error, double started)
{
	report(error, started, NULL, 0, 0, 0, 0);
}

static void report_record(double started, const struct ibv_path_record *p)
{
	report(0, started, &p->dgid, ntohs(p->dlid), ntohs(p->slid), ntohs(p->qosclass_sl) & 15, ntohs(p->pkey));
}

static const struct ibv_path_record *look_up(const char *ip)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP, .ai_qp_type = IBV_QPT_RC };

	if (own) {
		hints.ai_src_addr = own->ai_addr;
		hints.ai_src_len = own->ai_addrlen;
	}
	rdma_freeaddrinfo(last_info);
	last_info = NULL;
	if (rdma_getaddrinfo(ip, "7471", &hints, &last_info) || !last_info->ai_route_len)
		return NULL;
	return &((struct ibv_path_data *)last_info->ai_route)->path;
}

static void info(const char *ip)
{
	double started = now();
	const struct ibv_path_record *path = look_up(ip);

	if (path)
		report_record(started, path);
	else
		report_failure(ENODATA, started);
}

static void loop(const char *ip)
{
	struct pollfd input = { .events = POLLIN };
	struct ibv_path_record first = { 0 };
	int answered = 0, refused = 0, different = 0;
	char line[8];

	puts("{}");
	do {
		const struct ibv_path_record *path = look_up(ip);

		if (!path)
			refused++;
		else if (!answered++)
			first = *path;
		else
			different += !!memcmp(&first, path, sizeof(first));
	} while (!poll(&input, 1, 0));
	if (fgets(line, sizeof(line), stdin))
		printf("{\"answered\": %d, \"refused\": %d, \"different\": %d}\n", answered, refused, different);
}

/* The errno of a call that ends with an event. */
static int completion(struct rdma_cm_id *id, int result)
{
	struct rdma_cm_event *event;

	if (result || rdma_get_cm_event(id->channel, &event))
		return errno;
	result = abs(event->status);
	rdma_ack_cm_event(event);
	return result;
}

/* The time reported is that of the route alone, unless the address fails. */
static void resolve(void *source, void *destination, void *route, size_t route_size)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	double started = now();
	struct ibv_sa_path_rec *p;
	struct rdma_cm_id *id;
	int error;

	if (!channel || rdma_create_id(channel, &id, NULL, RDMA_PS_TCP)) {
		report_failure(errno, started);
		return;
	}
	error = completion(id, rdma_resolve_addr(id, source, destination, TIMEOUT_MS));
	if (!error) {
		started = now();
		error = completion(id, route ? rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, route, route_size)
					     : rdma_resolve_route(id, TIMEOUT_MS));
	}
	p = id->route.path_rec;
	if (error || !p)
		report_failure(error, started);
	else
		report(0, started, &p->dgid, ntohs(p->dlid), ntohs(p->slid), p->sl, ntohs(p->pkey));
	rdma_destroy_id(id);
	rdma_destroy_event_channel(channel);
}

static void follow(int set_route)
{
	if (!last_info || last_info->ai_family != AF_IB)
		report_failure(EAFNOSUPPORT, now());
	else
		resolve(last_info->ai_src_addr, last_info->ai_dst_addr, set_route ? last_info->ai_route : NULL,
			last_info->ai_route_len);
}

static struct addrinfo *parse_ip(const char *ip, const char *port)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *address;

	if (getaddrinfo(ip, port, &hints, &address))
		abort();
	return address;
}

static void choose_source(const char *ip)
{
	own = strcmp(ip, "none") ? parse_ip(ip, "0") : NULL;
	puts("{}");
}

static struct sockaddr_ib ib_address(const char *gid, int pkey, int port)
{
	struct sockaddr_ib address = {
		.sib_family = AF_IB, .sib_pkey = htons(pkey), .sib_sid = htobe64(RDMA_IB_IP_PS_TCP + port),
		.sib_sid_mask = ~0ull,
	};

	inet_pton(AF_INET6, gid, &address.sib_addr);
	return address;
}

static void route_ib(const char *sgid, const char *dgid, int pkey, int port)
{
	struct sockaddr_ib source = ib_address(sgid, pkey, 0), destination = ib_address(dgid, pkey, port);

	resolve(&source, &destination, NULL, 0);
}

static void routes(const char *sgid, long first, int count)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct sockaddr_ib source = ib_address(sgid, 0xffff, 0);
	struct rdma_cm_id *ids[count];
	struct rdma_cm_event *event;
	int right = 0;

	for (int i = 0; i < count; i++) {
		struct sockaddr_ib destination = ib_address(sgid, 0xffff, 7471);

		destination.sib_addr.sib_addr16[7] = htons(first + i);
		if (rdma_create_id(channel, &ids[i], (void *)(first + i), RDMA_PS_TCP) ||
		    completion(ids[i], rdma_resolve_addr(ids[i], (void *)&source, (void *)&destination, TIMEOUT_MS)))
			abort();
	}
	for (int i = 0; i < count; i++)
		if (rdma_resolve_route(ids[i], SLOW_SA_TIMEOUT_MS))
			abort();
	for (int i = 0; i < count; i++) {
		if (rdma_get_cm_event(channel, &event))
			abort();
		right += !event->status && ntohs(event->id->route.path_rec->dlid) == (long)event->id->context;
		rdma_ack_cm_event(event);
	}
	for (int i = 0; i < count; i++)
		rdma_destroy_id(ids[i]);
	rdma_destroy_event_channel(channel);
	printf("{\"right\": %d}\n", right);
}

static int round_trip(int fd)
{
	char sent[MESSAGE_SIZE] = "there and back", received[MESSAGE_SIZE];

	if (rsend(fd, sent, MESSAGE_SIZE, 0) < 0 || rrecv(fd, received, MESSAGE_SIZE, MSG_WAITALL) < 0)
		return -1;
	errno = EBADMSG;
	return memcmp(sent, received, MESSAGE_SIZE);
}

/* rsetsockopt only keeps the route, and rconnect gives it to the kernel. rgetsockopt then has what the kernel took. */
static void rsocket_route(const char *ip, const char *file)
{
	struct addrinfo *address = parse_ip(ip, "7471");
	int fd = rsocket(address->ai_family, SOCK_STREAM, 0);
	FILE *input = fopen(file, "r");
	struct ibv_path_data route[4];
	socklen_t size = fread(route, 1, sizeof(route), input);
	double started = now();

	fclose(input);
	if (rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, route, size) || rconnect(fd, address->ai_addr, address->ai_addrlen) ||
	    round_trip(fd) || rgetsockopt(fd, SOL_RDMA, RDMA_ROUTE, route, &size))
		report_failure(errno, started);
	else
		report_record(started, &route[0].path);
	rclose(fd);
}

static void rsocket_serve(const char *ip)
{
	struct addrinfo *address = parse_ip(ip, "7471");
	int listener = rsocket(address->ai_family, SOCK_STREAM, 0), fd;
	char message[MESSAGE_SIZE];

	if (rbind(listener, address->ai_addr, address->ai_addrlen) || rlisten(listener, 1))
		abort();
	puts("{}");
	while ((fd = raccept(listener, NULL, NULL)) >= 0) {
		while (rrecv(fd, message, MESSAGE_SIZE, MSG_WAITALL) == MESSAGE_SIZE)
			rsend(fd, message, MESSAGE_SIZE, 0);
		rclose(fd);
	}
}

int main(void)
{
	char line[256], a[64], b[64];
	int pkey, port, first, count;

	setbuf(stdin, NULL);	/* loop() polls the descriptor */
	setlinebuf(stdout);
	while (fgets(line, sizeof(line), stdin)) {
		if (sscanf(line, "info %63s", a) == 1)
			info(a);
		else if (sscanf(line, "source %63s", a) == 1)
			choose_source(a);
		else if (sscanf(line, "follow %63s", a) == 1)
			follow(!strcmp(a, "set"));
		else if (sscanf(line, "route-ib %63s %63s %d %d", a, b, &pkey, &port) == 4)
			route_ib(a, b, pkey, port);
		else if (sscanf(line, "routes %63s %d %d", a, &first, &count) == 3)
			routes(a, first, count);
		else if (sscanf(line, "rserve %63s", a) == 1)
			rsocket_serve(a);
		else if (sscanf(line, "route %63s %63s", a, b) == 2)
			resolve(own ? own->ai_addr : NULL, parse_ip(a, b)->ai_addr, NULL, 0);
		else if (sscanf(line, "rsocket %63s %63s", a, b) == 2)
			rsocket_route(a, b);
		else if (sscanf(line, "loop %63s", a) == 1)
			loop(a);
		else
			return 2;
	}
	return 0;
}
