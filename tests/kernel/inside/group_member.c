/*
 * usage: group_member DEVICE
 *
 * A UD queue pair with a privileged Q_Key that joins multicast groups at the SA, as acmd does, with none of its code.
 * Each line of input is answered with one of JSON:
 *     join MGID         joins the group and attaches to it; gives its MLID
 *     leave MGID MLID   detaches and leaves
 *     send MGID MLID HEX
 *     receive           gives the payloads that have come since the last "receive", in hex
 */
#include <arpa/inet.h>
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define QKEY 0x80010000
#define SA_LID 1
#define SA_SET 0x02
#define SA_DELETE 0x15
#define MULTICAST_QPN 0xffffff
#define GRH_SIZE 40
#define MAX_PAYLOAD 4096
#define RECEIVES 256

/* An SA MAD that holds an MCMemberRecord. */
struct __attribute__((packed)) member_mad {
	uint8_t base_version, class, class_version, method;
	uint16_t status, unused;
	uint64_t tid;
	uint16_t attribute;
	uint8_t other_headers[30];
	uint64_t mask;
	union ibv_gid mgid, port_gid;
	uint32_t qkey;
	uint16_t mlid;
	uint8_t mtu, tclass;
	uint16_t pkey;
	uint8_t rate_to_hop_limit[6], scope_and_state, rest[151];
};
/* MGID, PortGID, Q_Key, TClass, P_Key, SL, FlowLabel and JoinState, which an SA needs to create a group. */
#define MEMBER_MASK 0x130c7

static struct { uint8_t out[MAX_PAYLOAD], in[RECEIVES][GRH_SIZE + MAX_PAYLOAD]; } buffers;
static struct ibv_qp *qp;
static struct ibv_mr *mr;

static void post_receive(int slot)
{
	struct ibv_sge sge = { (uintptr_t)buffers.in[slot], sizeof(buffers.in[slot]), mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 }, *bad;

	assert(!ibv_post_recv(qp, &wr, &bad));
}

static void open_queue_pair(const char *name)
{
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_UD, .cap = { 1, RECEIVES, 1, 1 } };
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };
	struct ibv_device **device = ibv_get_device_list(NULL);
	struct ibv_pd *pd;

	while (strcmp(ibv_get_device_name(*device), name))
		device++;
	pd = ibv_alloc_pd(ibv_open_device(*device));
	mr = ibv_reg_mr(pd, &buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE);
	init.send_cq = init.recv_cq = ibv_create_cq(pd->context, RECEIVES, NULL, NULL, 0);
	qp = ibv_create_qp(pd, &init);
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	for (int slot = 0; slot < RECEIVES; slot++)
		post_receive(slot);
}

/* Sends the first bytes of buffers.out. The fabric has delivered them when this returns. */
static void send_to(struct ibv_ah_attr address, uint32_t qpn, uint32_t size)
{
	struct ibv_sge sge = { (uintptr_t)buffers.out, size, mr->lkey };
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1 }, *bad;

	address.port_num = 1;
	wr.wr.ud.ah = ibv_create_ah(qp->pd, &address);
	wr.wr.ud.remote_qpn = qpn;
	wr.wr.ud.remote_qkey = QKEY;
	assert(!ibv_post_send(qp, &wr, &bad));
	ibv_destroy_ah(wr.wr.ud.ah);
}

/* Gives the group's MLID. Packets that were not yet received are dropped. */
static int tell_sa(uint8_t method, union ibv_gid mgid)
{
	struct member_mad mad = {
		.base_version = 1, .class = 3, .class_version = 2, .method = method, .attribute = htons(0x38),
		.mask = htobe64(MEMBER_MASK), .mgid = mgid, .qkey = htonl(QKEY), .pkey = 0xffff, .scope_and_state = 1,
	};
	union ibv_gid own;
	struct ibv_wc wc;

	assert(!ibv_query_gid(qp->context, 1, 0, &own));
	mad.port_gid = own;
	memcpy(buffers.out, &mad, sizeof(mad));
	send_to((struct ibv_ah_attr){ .dlid = SA_LID }, 1, sizeof(mad));
	do {
		while (!ibv_poll_cq(qp->recv_cq, 1, &wc))
			usleep(1000);
		memcpy(&mad, buffers.in[wc.wr_id] + GRH_SIZE, sizeof(mad));
		post_receive(wc.wr_id);
	} while (wc.src_qp != 1);
	assert(!mad.status && mad.qkey == htonl(QKEY));
	return ntohs(mad.mlid);
}

static void send_to_group(union ibv_gid mgid, int mlid, const char *hex)
{
	size_t size = strlen(hex) / 2;

	for (size_t i = 0; i < size; i++)
		buffers.out[i] = strtol((char[]){ hex[2 * i], hex[2 * i + 1], 0 }, NULL, 16);
	send_to((struct ibv_ah_attr){ .dlid = mlid, .is_global = 1, .grh.dgid = mgid }, MULTICAST_QPN, size);
}

static void print_received(void)
{
	struct ibv_wc wc;

	printf("[");
	for (const char *comma = ""; ibv_poll_cq(qp->recv_cq, 1, &wc); comma = ",") {
		assert(wc.status == IBV_WC_SUCCESS);
		printf("%s\"", comma);
		for (uint32_t i = GRH_SIZE; i < wc.byte_len; i++)
			printf("%02x", buffers.in[wc.wr_id][i]);
		printf("\"");
		post_receive(wc.wr_id);
	}
	puts("]");
}

int main(int argc, char **argv)
{
	static char line[3 * MAX_PAYLOAD], command[sizeof(line)], group[sizeof(line)], hex[sizeof(line)];

	setlinebuf(stdout);
	open_queue_pair(argv[1]);
	while (fgets(line, sizeof(line), stdin)) {
		union ibv_gid mgid;
		int mlid = 0;

		sscanf(line, "%s %s %d %s", command, group, &mlid, hex);
		if (!strcmp(command, "receive")) {
			print_received();
			continue;
		}
		assert(inet_pton(AF_INET6, group, &mgid));
		if (!strcmp(command, "join")) {
			mlid = tell_sa(SA_SET, mgid);
			assert(!ibv_attach_mcast(qp, &mgid, mlid));
		} else if (!strcmp(command, "leave")) {
			assert(!ibv_detach_mcast(qp, &mgid, mlid));
			tell_sa(SA_DELETE, mgid);
		} else {
			send_to_group(mgid, mlid, hex);
		}
		printf("%d\n", mlid);
	}
	return 0;
}
