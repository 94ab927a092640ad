/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * fakeib: test-only InfiniBand link-layer adapters joined by an in-memory fabric.
 * Adapter n has one port, with GID fe80::2:0:0:n+1 and at first LID n+1.
 * The SM LID is 1. There is no QP0.
 *
 * It reports the hfi1 driver id with ABI 1, for which the stock hfi1verbs provider posts and polls
 * through system calls. So the buffers of sends and receives are touched only in their owner's context
 * (post_send, poll_cq), and need no key. RDMA reads and writes do. For throw-away guests.
 */
#include <linux/module.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>

#define MAX_SGE 16
#define MAX_MESSAGE (1 << 20)
#define MAX_GROUPS 16
#define MTU 4096
#define PKEYS 2
#define SUBNET_PREFIX (0xfe80ull << 48)

struct hca { struct ib_device ib; u16 lid; u16 pkeys[PKEYS]; bool down; };
struct ah { struct ib_ah ib; struct rdma_ah_attr attr; };
struct group { union ib_gid mgid; u16 mlid; };
struct cq {
	struct ib_cq ib;
	struct list_head done;
	struct work_struct notify;
	bool armed;
	uint empty_polls;
};
struct qp {
	struct ib_qp ib;
	struct list_head link;
	struct list_head posted;	/* receives that wait for a message */
	struct list_head arrived;	/* messages that wait for a receive */
	struct ib_qp_attr attr;
	struct group groups[MAX_GROUPS];
	bool signal_all;
};
/* A work request: on one of its queue pair's lists while it waits, then on cq.done. */
struct wqe {
	struct list_head link;
	struct ib_wc wc;
	struct ib_sge sge[MAX_SGE];
	int num_sge;
	void *data;
};
#define to(type, p) container_of(p, struct type, ib)

/* Guards the list of queue pairs, and every queue. */
extern spinlock_t fabric_lock;
extern struct list_head fabric_qps;

static inline union ib_gid gid_of(const struct ib_device *dev)
{
	return (union ib_gid){ .global = { cpu_to_be64(SUBNET_PREFIX), dev->node_guid } };
}

/* memory.c */
enum copy_direction { FROM_REGION, TO_REGION };
extern const struct ib_device_ops memory_ops;
int copy_region(u32 key, u64 address, void *bytes, u32 len, enum copy_direction direction);

/* queues.c */
extern const struct ib_device_ops queue_ops;
struct wqe *new_wqe(struct ib_qp *qp, u64 wr_id, enum ib_wc_opcode opcode);
void complete_wqe(struct ib_cq *ib, struct wqe *w);
void match_receives(struct qp *qp);
struct group *find_group(struct qp *qp, const union ib_gid *mgid, u16 mlid);

/* wire.c */
int post_send(struct ib_qp *ib, const struct ib_send_wr *wr, const struct ib_send_wr **bad);

#define OP(name) .name = name
