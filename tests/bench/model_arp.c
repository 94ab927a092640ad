/*
 * A model of a whole launch: each rank resolves an address by ARP, then its route, and then takes the node's next peer.
 * model_arp.py runs it, and says what each setting means.
 * usage: model_arp NAME=VALUE ... <NODES
 * NODES has a line for each node: when it starts, when acmd has all its paths, and the seconds for each path until then.
 * The servers come last. Prints one JSON object.
 *
 * The kernel's rules, as the kernel tier shows them:
 *
 *   - A request is broadcast, and repeated each second. The asked node learns the asker, and needs a path to reply.
 *   - Any request fills an existing entry for its sender. So it resolves all who wait for that sender, and all who
 *     have an empty entry for it.
 *   - A full neighbour table takes a new entry only in place of one that is 5 s old. A node that has no room for an
 *     entry neither asks nor replies.
 *
 * Every node receives every broadcast, so one receive ring stands for all, and a broadcast is heard by all or by none.
 * A rank whose address or route times out is counted, and tries again. Switches lose nothing.
 */
#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TICK_S 20e-6
#define WHEEL_TICKS (1 << 17)
#define RING_PACKETS 256 /* IPoIB's recv_queue_size */
#define REPEAT_S 1.0
#define EVICTABLE_AFTER_S 5.0
#define KERNEL_WAIT_S 2.0 /* for ibacm's reply */
#define HITS_AT_A_TIME 16
#define NOBODY (-1)

enum daemon { NO_DAEMON, IBACM, ACMD };

static int clients, servers, peers, ranks, daemon_kind, table_limit, room, block_size;
static int launch_neighbours, highest_threshold, neighbours_for_a_block, neighbours_for_all_blocks;
static double launch_within_s, overhear_s, shortest_gap_s, longest_gap_s, announce_for_s, arrivals_end_after_s;
static double broadcast_s, query_s, latency_s, longest_queue_s, timeout_s, ipoib_timeout_s;
static double address_cpu_s, route_cpu_s, event_cpu_s, add_cpu_s, sweep_cpu_s, horizon_s;

/* A kernel wants a path: for a rank's route, or else for IPoIB's reply to that rank's ARP request. */
struct lookup {
	int node, peer, rank, references;
	bool is_for_ipoib, is_held;
	struct lookup *next; /* in ibacm's queue */
};

typedef void handler(int who, void *what);

struct event {
	struct event *next;
	long tick;
	handler *handle;
	int who;
	void *what;
};

struct rank {
	int peer; /* whose address it waits for */
	int previous, next; /* among those who wait for that peer */
	bool has_entry;
	double asked_at, repeat_at;
};

struct gain {
	int peer;
	double at;
};

/* One node's view of one block of addresses, in the present launch. */
struct block {
	int gains, empty_count;
	bool has_entries;
	uint8_t empty[UINT8_MAX + 1]; /* the addresses that have not been overheard yet */
};

struct node {
	double starts_at, paths_complete_at, path_gap_s;
	int first_step, steps, first_waiter;
	double cpu_free_at, ipoib_free_at, routes_free_at;
	struct lookup *ibacm_first, *ibacm_last;
	float *entry_made_at; /* a ring of the latest entries, if the table can fill */
	long entries_made;
	/* The rest is acmd's overhearing. */
	bool is_overhearing, has_dummy_entry;
	int threshold, gains, neighbours, entries_added;
	double latest_at, counted_at, sweep_at, worker_free_at;
	struct gain *recent; /* a ring */
	struct block *blocks;
	double *overhears_from; /* for each block */
};

/* What a node has of one peer. */
enum { ENTRY = 1, IPOIB_ASKS = 2, IPOIB_HAS_PATH = 4, IBACM_HAS_PATH = 8 };

static struct event *wheel[WHEEL_TICKS], *spare_events;
static struct rank *rank;
static struct node *node;
static uint8_t *pairs;
static double *heard_at; /* each node's latest broadcast that was not dropped */
static int *order, nodes, blocks, running, overhearing;
static long tick, offered, timeouts, failed_routes, routes;
static double now, ring_free_at, sa_free_at, share_heard = 1, slowest_s;

static void *zeroed(size_t count, size_t size)
{
	void *memory = calloc(count, size);

	if (!memory) {
		perror("model_arp");
		exit(1);
	}
	return memory;
}

static uint8_t *pair(int me, int peer)
{
	return &pairs[(size_t)me * nodes + peer];
}

/* Queue work for something that does one piece at a time, and return when it will be done. */
static double occupy(double *free_at, double seconds)
{
	return *free_at = fmax(*free_at, now) + seconds;
}

/* ---- Time ---- */

static void put_on_wheel(struct event *event)
{
	event->next = wheel[event->tick % WHEEL_TICKS];
	wheel[event->tick % WHEEL_TICKS] = event;
}

static void at(double time, handler *handle, int who, void *what)
{
	struct event *event = spare_events ? spare_events : zeroed(1, sizeof(*event));
	long due = ceil(time / TICK_S);

	spare_events = event->next;
	*event = (struct event){ NULL, due > tick ? due : tick + 1, handle, who, what };
	put_on_wheel(event);
}

static void run_tick(void)
{
	struct event *event = wheel[tick % WHEEL_TICKS], *next;

	wheel[tick % WHEEL_TICKS] = NULL;
	for (; event; event = next) {
		next = event->next;
		if (event->tick > tick) {
			put_on_wheel(event);
			continue;
		}
		event->handle(event->who, event->what);
		event->next = spare_events;
		spare_events = event;
	}
}

/* ---- The receive ring and the neighbour table ---- */

static handler hear_request, hear_announcement, next_peer, ask_for_route;
static void resolved(int r);

static void broadcast(handler *hear, int who, void *what)
{
	bool fits = ring_free_at - now < RING_PACKETS * broadcast_s;

	offered++;
	share_heard += (fits - share_heard) / 1000;
	if (fits)
		at(occupy(&ring_free_at, broadcast_s), hear, who, what);
}

/* While the ring is full, a reply has the same chance as the latest thousand broadcasts. */
static bool reply_fits(void)
{
	return ring_free_at - now < RING_PACKETS / 2 * broadcast_s || drand48() < share_heard;
}

static bool make_entry(struct node *n)
{
	float *oldest;

	if (!n->entry_made_at)
		return true;
	oldest = &n->entry_made_at[n->entries_made % table_limit];
	if (n->entries_made >= table_limit && now - *oldest < EVICTABLE_AFTER_S)
		return false;
	*oldest = now;
	n->entries_made++;
	return true;
}

static bool has_overheard(int me, int peer)
{
	return heard_at[peer] >= node[me].overhears_from[peer / block_size];
}

/* ---- acmd's overhearing, as in acmd/addresses/launch.py and overhearing.py ---- */

/* One task adds the blocks and sweeps them in turn, on the processor that also serves the routes. */
static double work_on_entries(struct node *n, double seconds)
{
	occupy(&n->cpu_free_at, seconds);
	return occupy(&n->worker_free_at, seconds);
}

static void block_added(int number, void *what)
{
	struct node *n = what;
	struct block *block = &n->blocks[number];
	int me = n - node;

	n->overhears_from[number] = now;
	block->empty_count = 0;
	for (int peer = number * block_size; peer < nodes && peer < (number + 1) * block_size; peer++)
		if (peer != me && !(*pair(me, peer) & ENTRY))
			block->empty[block->empty_count++] = peer % block_size;
}

static void block_swept(int number, void *what)
{
	struct node *n = what;

	n->overhears_from[number] = INFINITY;
	n->blocks[number].empty_count = 0;
}

static void add_due_blocks(struct node *n)
{
	int fewest = n->neighbours >= neighbours_for_all_blocks ? 1 : neighbours_for_a_block;

	for (int number = 0; number < blocks && n->entries_added + block_size <= room; number++) {
		struct block *block = &n->blocks[number];

		if (block->has_entries || block->gains < fewest)
			continue;
		block->has_entries = true;
		n->entries_added += block_size;
		at(work_on_entries(n, block_size * add_cpu_s), block_added, number, n);
	}
}

/*
 * An event for each receiver of each broadcast would be too many. So a node counts what it has overheard only before
 * it announces itself, and dates that to its previous count.
 */
static void count_overheard(int me)
{
	struct node *n = &node[me];
	int filled = 0;

	for (int number = 0; number < blocks; number++) {
		struct block *block = &n->blocks[number];
		int kept = 0;

		for (int index = 0; index < block->empty_count; index++)
			if (heard_at[number * block_size + block->empty[index]] < n->overhears_from[number])
				block->empty[kept++] = block->empty[index];
		filled += block->empty_count - kept;
		block->empty_count = kept;
	}
	if (filled) {
		occupy(&n->cpu_free_at, filled * event_cpu_s);
		n->neighbours += filled;
		n->latest_at = fmax(n->latest_at, n->counted_at);
		add_due_blocks(n);
	}
	n->counted_at = now;
}

static void sweep(int me, void *unused)
{
	struct node *n = &node[me];

	for (int number = 0; number < blocks; number++) {
		if (n->blocks[number].has_entries)
			at(work_on_entries(n, block_size * sweep_cpu_s), block_swept, number, n);
		n->blocks[number].has_entries = false;
		n->blocks[number].gains = 0;
	}
	n->threshold = n->neighbours < block_size ? fmin(highest_threshold, 2 * n->threshold) : launch_neighbours;
	n->is_overhearing = false;
	n->entries_added = n->neighbours = n->gains = 0;
	overhearing--;
}

/* An announcement is a request for an address that nobody has. */
static void announce(int me, void *unused)
{
	struct node *n = &node[me];
	double next_at = now + shortest_gap_s + drand48() * (longest_gap_s - shortest_gap_s);

	count_overheard(me);
	if ((n->neighbours >= block_size || now - n->latest_at <= announce_for_s) && n->has_dummy_entry)
		broadcast(hear_announcement, me, NULL);
	if (next_at < n->sweep_at)
		at(next_at, announce, me, NULL);
}

static struct gain *recent_gain(struct node *n, int age)
{
	return &n->recent[(n->gains - 1 - age) % highest_threshold];
}

static void begin_overhearing(int me)
{
	struct node *n = &node[me];

	n->is_overhearing = true;
	overhearing++;
	n->sweep_at = now + overhear_s;
	at(n->sweep_at, sweep, me, NULL);
	n->has_dummy_entry = make_entry(n);
	announce(me, NULL);
	for (int age = 0; age < n->threshold; age++, n->neighbours++)
		n->blocks[recent_gain(n, age)->peer / block_size].gains++;
	add_due_blocks(n);
}

/* The node has a new neighbour that it did not overhear. */
static void gain(int me, int peer)
{
	struct node *n = &node[me];

	*pair(me, peer) |= ENTRY;
	if (daemon_kind != ACMD)
		return;
	occupy(&n->cpu_free_at, event_cpu_s);
	if (now - n->latest_at > arrivals_end_after_s)
		n->threshold = launch_neighbours;
	n->latest_at = now;
	if (n->is_overhearing) {
		n->neighbours++;
		n->blocks[peer / block_size].gains++;
		add_due_blocks(n);
		return;
	}
	n->gains++;
	*recent_gain(n, 0) = (struct gain){ peer, now };
	if (n->gains >= n->threshold && now - recent_gain(n, n->threshold - 1)->at <= launch_within_s)
		begin_overhearing(me);
}

/* ---- Paths ---- */

static void use_routes(int r, int count)
{
	routes += count;
	at(occupy(&node[r / ranks].cpu_free_at, count * (address_cpu_s + route_cpu_s)), next_peer, r, NULL);
}

static void send_reply(int r, int from)
{
	if (rank[r].peer == from && rank[r].has_entry && reply_fits())
		resolved(r);
}

static void release(struct lookup *lookup)
{
	if (!--lookup->references)
		free(lookup);
}

static void later_for(struct lookup *lookup, double time, handler *handle, int who)
{
	lookup->references++;
	at(time, handle, who, lookup);
}

static void end_lookup(int has_path, void *what)
{
	struct lookup *lookup = what;

	if (lookup->is_for_ipoib) {
		*pair(lookup->node, lookup->peer) ^= IPOIB_ASKS | (has_path ? IPOIB_HAS_PATH : 0);
		if (has_path)
			send_reply(lookup->rank, lookup->node);
	} else if (has_path) {
		use_routes(lookup->rank, 1);
	} else {
		failed_routes++;
		ask_for_route(lookup->rank, &node[lookup->peer]);
	}
	release(lookup);
}

/* Returns when the SA's reply arrives. It drops a request while its queue is too long. */
static double query_sa(void)
{
	return sa_free_at - now > longest_queue_s ? INFINITY : occupy(&sa_free_at, query_s) + latency_s;
}

static void ask_sa_as_kernel(struct lookup *lookup)
{
	double deadline = now + (lookup->is_for_ipoib ? ipoib_timeout_s : timeout_s), reply_at = query_sa();

	later_for(lookup, fmin(reply_at, deadline), end_lookup, reply_at <= deadline);
}

static void stop_waiting_for_ibacm(int unused, void *what)
{
	struct lookup *lookup = what;

	if (lookup->is_held)
		ask_sa_as_kernel(lookup);
	lookup->is_held = false;
	release(lookup);
}

static handler ibacm_query_ended;

static void send_ibacm_query(struct lookup *lookup)
{
	double reply_at = query_sa();

	later_for(lookup, fmin(reply_at, now + longest_queue_s), ibacm_query_ended, reply_at <= now + longest_queue_s);
}

static void ibacm_query_ended(int has_path, void *what)
{
	struct lookup *lookup = what;
	struct node *n = &node[lookup->node];

	if (has_path) {
		*pair(lookup->node, lookup->peer) |= IBACM_HAS_PATH;
		if (lookup->is_held)
			later_for(lookup, now, end_lookup, true);
		lookup->is_held = false;
	}
	if ((n->ibacm_first = lookup->next))
		send_ibacm_query(n->ibacm_first);
	lookup->references--; /* It has left the queue. */
	release(lookup);
}

/* ibacm has one query at the SA at a time, and keeps each answer. */
static void ask_ibacm(struct lookup *lookup)
{
	struct node *n = &node[lookup->node];

	if (*pair(lookup->node, lookup->peer) & IBACM_HAS_PATH) {
		later_for(lookup, now, end_lookup, true);
		return;
	}
	lookup->is_held = true;
	lookup->references++;
	later_for(lookup, now + KERNEL_WAIT_S, stop_waiting_for_ibacm, 0);
	if (n->ibacm_first)
		n->ibacm_last->next = lookup;
	else
		send_ibacm_query(n->ibacm_first = lookup);
	n->ibacm_last = lookup;
}

/* Until acmd has all paths they come one at a time, IPoIB's first. */
static void ask_acmd(struct lookup *lookup)
{
	struct node *n = &node[lookup->node];
	double *free_at = lookup->is_for_ipoib ? &n->ipoib_free_at : &n->routes_free_at;
	double begins_at = fmax(now, fmax(*free_at, n->ipoib_free_at));

	*free_at = fmax(begins_at, fmin(begins_at + n->path_gap_s, n->paths_complete_at));
	if (lookup->is_for_ipoib) {
		occupy(&n->cpu_free_at, route_cpu_s);
		*free_at += route_cpu_s;
	}
	later_for(lookup, *free_at, end_lookup, true);
}

static void look_up(int me, int peer, int r, bool is_for_ipoib)
{
	struct lookup *lookup = zeroed(1, sizeof(*lookup));

	*lookup = (struct lookup){ .node = me, .peer = peer, .rank = r, .is_for_ipoib = is_for_ipoib };
	if (daemon_kind == ACMD)
		ask_acmd(lookup);
	else if (daemon_kind == IBACM)
		ask_ibacm(lookup);
	else
		ask_sa_as_kernel(lookup);
}

static void ask_for_route(int r, void *peer)
{
	look_up(r / ranks, (struct node *)peer - node, r, false);
}

/* ---- ARP ---- */

static void resolved(int r)
{
	struct rank *k = &rank[r];
	int peer = k->peer;

	*(k->previous == NOBODY ? &node[peer].first_waiter : &rank[k->previous].next) = k->next;
	if (k->next != NOBODY)
		rank[k->next].previous = k->previous;
	k->peer = NOBODY;
	gain(r / ranks, peer);
	ask_for_route(r, &node[peer]);
}

static void hear_announcement(int sender, void *unused)
{
	heard_at[sender] = now;
	while (node[sender].first_waiter != NOBODY)
		resolved(node[sender].first_waiter);
}

static void hear_request(int r, void *asked)
{
	int sender = r / ranks, me = (struct node *)asked - node;
	uint8_t *has = pair(me, sender);

	hear_announcement(sender, NULL);
	if (!(*has & ENTRY)) {
		if (has_overheard(me, sender))
			*has |= ENTRY;
		else if (make_entry(&node[me]))
			gain(me, sender);
		else
			return;
	}
	if (*has & IPOIB_HAS_PATH) {
		send_reply(r, me);
	} else if (!(*has & IPOIB_ASKS)) {
		*has |= IPOIB_ASKS;
		look_up(me, sender, r, true);
	}
}

/* The timer of a rank that has since been resolved finds it idle, or waiting for a later time. */
static void send_request(int r, void *unused)
{
	struct rank *k = &rank[r];

	if (k->peer == NOBODY || now < k->repeat_at - TICK_S / 2)
		return;
	if (now - k->asked_at > timeout_s - TICK_S / 2) {
		timeouts++;
		k->asked_at = now;
	}
	if (!k->has_entry && (k->has_entry = make_entry(&node[r / ranks]))) {
		k->previous = NOBODY;
		k->next = node[k->peer].first_waiter;
		if (k->next != NOBODY)
			rank[k->next].previous = r;
		node[k->peer].first_waiter = r;
	}
	if (k->has_entry)
		broadcast(hear_request, r, &node[k->peer]);
	k->repeat_at = now + REPEAT_S;
	at(k->repeat_at, send_request, r, NULL);
}

/* ---- Ranks ---- */

/* Each node takes its peers in an order of its own. */
static int peer_at(int me, int step)
{
	int place = (node[me].first_step + step) % peers;

	return servers ? clients + place : (me + order[place]) % clients;
}

static void next_peer(int r, void *unused)
{
	int me = r / ranks, hits = 0;
	struct node *n = &node[me];
	bool has_all_paths = daemon_kind == ACMD && now >= n->paths_complete_at;

	for (; n->steps < peers && hits < HITS_AT_A_TIME; n->steps++, hits++) {
		int peer = peer_at(me, n->steps);
		bool has_address = has_overheard(me, peer) || *pair(me, peer) & ENTRY;

		if (has_address && has_all_paths)
			continue;
		if (hits)
			break;
		n->steps++;
		if (has_address) {
			ask_for_route(r, &node[peer]);
		} else {
			rank[r] = (struct rank){ .peer = peer, .asked_at = now };
			send_request(r, NULL);
		}
		return;
	}
	if (hits) {
		use_routes(r, hits);
		return;
	}
	running--;
	slowest_s = fmax(slowest_s, now - n->starts_at);
}

/* ---- Setting up ---- */

static double setting(char **words, const char *name)
{
	size_t length = strlen(name);

	for (; *words; words++)
		if (!strncmp(*words, name, length) && (*words)[length] == '=')
			return atof(*words + length + 1);
	fprintf(stderr, "model_arp: %s is not given\n", name);
	exit(2);
}

static void read_settings(char **words)
{
#define READ(name) name = setting(words, #name)
	READ(clients), READ(servers), READ(peers), READ(ranks), READ(daemon_kind), READ(horizon_s);
	READ(table_limit), READ(room), READ(launch_neighbours), READ(launch_within_s), READ(overhear_s), READ(block_size);
	READ(shortest_gap_s), READ(longest_gap_s), READ(announce_for_s), READ(arrivals_end_after_s);
	READ(highest_threshold), READ(neighbours_for_a_block), READ(neighbours_for_all_blocks);
	assert(block_size <= UINT8_MAX + 1);
	READ(broadcast_s), READ(query_s), READ(latency_s), READ(longest_queue_s), READ(timeout_s), READ(ipoib_timeout_s);
	READ(address_cpu_s), READ(route_cpu_s), READ(event_cpu_s), READ(add_cpu_s), READ(sweep_cpu_s);
	srand48(setting(words, "seed"));
	nodes = clients + servers;
	blocks = nodes / block_size + 1;
}

static void read_node(int me)
{
	struct node *n = &node[me];

	if (scanf("%lf %lf %lf", &n->starts_at, &n->paths_complete_at, &n->path_gap_s) != 3) {
		fprintf(stderr, "model_arp: node %d has no line\n", me);
		exit(2);
	}
	n->first_step = drand48() * nodes;
	n->first_waiter = NOBODY;
	n->entry_made_at = table_limit < nodes ? zeroed(table_limit, sizeof(float)) : NULL;
	n->latest_at = -INFINITY;
	n->recent = zeroed(highest_threshold, sizeof(struct gain));
	n->blocks = zeroed(blocks, sizeof(struct block));
	n->overhears_from = zeroed(blocks, sizeof(double));
	for (int block = 0; block < blocks; block++)
		block_swept(block, n);
	heard_at[me] = -INFINITY;
}

int main(int argc, char **argv)
{
	read_settings(argv);
	node = zeroed(nodes, sizeof(*node));
	rank = zeroed((size_t)clients * ranks, sizeof(*rank));
	pairs = zeroed(nodes, nodes);
	heard_at = zeroed(nodes, sizeof(*heard_at));
	order = zeroed(clients, sizeof(*order));
	for (int place = 0; place < clients - 1; place++) { /* a shuffle of the distances from 1 up */
		int other = drand48() * (place + 1);

		order[place] = order[other];
		order[other] = place + 1;
	}
	for (int me = 0; me < nodes; me++)
		read_node(me);
	for (running = 0; running < clients * ranks; running++) {
		rank[running].peer = NOBODY;
		at(node[running / ranks].starts_at, next_peer, running, NULL);
	}
	while ((running || overhearing) && now < horizon_s) {
		now = ++tick * TICK_S;
		run_tick();
	}
	printf("{\"seconds\": %f, \"share_done\": %.9f, \"timeouts\": %ld, \"failed_routes\": %ld, "
	       "\"broadcasts\": %ld}\n",
	       running ? now : slowest_s, (double)routes / clients / peers, timeouts,
	       failed_routes, offered);
}
