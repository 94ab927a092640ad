// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Completion queues, queue pairs and their receive side. */
#include <linux/delay.h>
#include "fakeib.h"

/*
 * A program that spins on a completion queue would starve its peer, which shares the guest's one processor.
 * So after this many empty polls in a row, each further one sleeps. The count begins again when the program asks for
 * an event or posts a send, since it is then not spinning.
 */
#define SPIN_POLLS 8
#define SPIN_SLEEP_US 200

DEFINE_SPINLOCK(fabric_lock);
LIST_HEAD(fabric_qps);
static u32 next_qpn = 0x10;

static void free_wqe(struct wqe *w)
{
	list_del(&w->link);
	kfree(w->data);
	kfree(w);
}

static void cq_notify(struct work_struct *work)
{
	struct cq *cq = container_of(work, struct cq, notify);

	local_bh_disable();	/* IPoIB schedules NAPI from its handler */
	if (cq->ib.comp_handler)
		cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
	local_bh_enable();
}

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 11, 0)
static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *a, struct uverbs_attr_bundle *u)
#else
static int create_cq(struct ib_cq *ib, const struct ib_cq_init_attr *a, struct ib_udata *u)
#endif
{
	ib->cqe = a->cqe;
	INIT_LIST_HEAD(&to(cq, ib)->done);
	INIT_WORK(&to(cq, ib)->notify, cq_notify);
	return 0;
}

static int destroy_cq(struct ib_cq *ib, struct ib_udata *u)
{
	cancel_work_sync(&to(cq, ib)->notify);
	return 0;
}

void complete_wqe(struct ib_cq *ib, struct wqe *w)
{
	struct cq *cq = to(cq, ib);

	list_move_tail(&w->link, &cq->done);
	if (cq->armed)
		schedule_work(&cq->notify);
	cq->armed = false;
}

static int req_notify_cq(struct ib_cq *ib, enum ib_cq_notify_flags how)
{
	unsigned long f;
	int missed;

	spin_lock_irqsave(&fabric_lock, f);
	to(cq, ib)->armed = true;
	to(cq, ib)->empty_polls = 0;
	missed = (how & IB_CQ_REPORT_MISSED_EVENTS) && !list_empty(&to(cq, ib)->done);
	spin_unlock_irqrestore(&fabric_lock, f);
	return missed;
}

static void scatter(struct wqe *w, bool user)
{
	u32 off = 0, len;
	int i;

	for (i = 0; i < w->num_sge && off < w->wc.byte_len; i++, off += len) {
		len = min(w->sge[i].length, w->wc.byte_len - off);
		if (!user)
			memcpy((void *)w->sge[i].addr, w->data + off, len);
		else if (copy_to_user(u64_to_user_ptr(w->sge[i].addr), w->data + off, len))
			w->wc.status = IB_WC_LOC_PROT_ERR;
	}
	if (off < w->wc.byte_len)
		w->wc.status = IB_WC_LOC_LEN_ERR;
}

static int poll_cq(struct ib_cq *ib, int max, struct ib_wc *wc)
{
	unsigned long f;
	struct wqe *w;
	int n;

	for (n = 0; n < max; n++) {
		spin_lock_irqsave(&fabric_lock, f);
		w = list_first_entry_or_null(&to(cq, ib)->done, struct wqe, link);
		if (w)
			list_del_init(&w->link);
		spin_unlock_irqrestore(&fabric_lock, f);
		if (!w)
			break;
		if (w->data)
			scatter(w, ib->uobject);
		wc[n] = w->wc;
		free_wqe(w);
	}
	if (n)
		to(cq, ib)->empty_polls = 0;
	else if (ib->uobject && ++to(cq, ib)->empty_polls > SPIN_POLLS)
		usleep_range(SPIN_SLEEP_US, 2 * SPIN_SLEEP_US);
	return n;
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *init, struct ib_udata *u)
{
	struct qp *qp = to(qp, ib);
	unsigned long f;

	if (init->qp_type != IB_QPT_UD && init->qp_type != IB_QPT_GSI && init->qp_type != IB_QPT_RC)
		return -EOPNOTSUPP;
	INIT_LIST_HEAD(&qp->posted);
	INIT_LIST_HEAD(&qp->arrived);
	qp->attr.cap = init->cap;
	qp->signal_all = init->sq_sig_type == IB_SIGNAL_ALL_WR;
	spin_lock_irqsave(&fabric_lock, f);
	ib->qp_num = init->qp_type == IB_QPT_GSI ? 1 : next_qpn++;
	list_add_tail(&qp->link, &fabric_qps);
	spin_unlock_irqrestore(&fabric_lock, f);
	return 0;
}

static void flush_posted(struct qp *qp)
{
	struct wqe *w, *next;

	list_for_each_entry_safe(w, next, &qp->posted, link) {
		w->wc.status = IB_WC_WR_FLUSH_ERR;
		complete_wqe(qp->ib.recv_cq, w);
	}
}

static int modify_qp(struct ib_qp *ib, struct ib_qp_attr *a, int mask, struct ib_udata *u)
{
	struct qp *qp = to(qp, ib);
	unsigned long f;

	spin_lock_irqsave(&fabric_lock, f);
	if (mask & IB_QP_QKEY)
		qp->attr.qkey = a->qkey;
	if (mask & IB_QP_PKEY_INDEX)
		qp->attr.pkey_index = a->pkey_index;
	if (mask & IB_QP_DEST_QPN)
		qp->attr.dest_qp_num = a->dest_qp_num;
	if (mask & IB_QP_AV) {
		qp->attr.ah_attr = a->ah_attr;
		qp->attr.ah_attr.grh.sgid_attr = NULL;
	}
	if (mask & IB_QP_STATE)
		qp->attr.qp_state = a->qp_state;
	if (qp->attr.qp_state == IB_QPS_ERR)
		flush_posted(qp);
	spin_unlock_irqrestore(&fabric_lock, f);
	return 0;
}

static int query_qp(struct ib_qp *ib, struct ib_qp_attr *a, int mask, struct ib_qp_init_attr *init)
{
	*a = to(qp, ib)->attr;
	init->cap = a->cap;
	return 0;
}

static void drop_wqes(struct list_head *list, struct ib_qp *owner)
{
	struct wqe *w, *next;

	list_for_each_entry_safe(w, next, list, link)
		if (w->wc.qp == owner)
			free_wqe(w);
}

static int destroy_qp(struct ib_qp *ib, struct ib_udata *u)
{
	unsigned long f;

	spin_lock_irqsave(&fabric_lock, f);
	list_del(&to(qp, ib)->link);
	drop_wqes(&to(qp, ib)->posted, ib);
	drop_wqes(&to(qp, ib)->arrived, ib);
	drop_wqes(&to(cq, ib->send_cq)->done, ib);
	drop_wqes(&to(cq, ib->recv_cq)->done, ib);
	spin_unlock_irqrestore(&fabric_lock, f);
	return 0;
}

struct group *find_group(struct qp *qp, const union ib_gid *mgid, u16 mlid)
{
	struct group *each;

	for (each = qp->groups; each < qp->groups + MAX_GROUPS; each++)
		if (each->mlid == mlid && !memcmp(&each->mgid, mgid, sizeof(*mgid)))
			return each;
	return NULL;
}

static const struct group no_group;

static int swap_group(struct qp *qp, struct group old, struct group new)
{
	struct group *slot;
	unsigned long f;

	spin_lock_irqsave(&fabric_lock, f);
	slot = find_group(qp, &old.mgid, old.mlid);
	if (slot)
		*slot = new;
	spin_unlock_irqrestore(&fabric_lock, f);
	return slot ? 0 : -EINVAL;
}

static int attach_mcast(struct ib_qp *ib, union ib_gid *mgid, u16 mlid)
{
	if (find_group(to(qp, ib), mgid, mlid))
		return 0;
	return swap_group(to(qp, ib), no_group, (struct group){ *mgid, mlid });
}

static int detach_mcast(struct ib_qp *ib, union ib_gid *mgid, u16 mlid)
{
	return swap_group(to(qp, ib), (struct group){ *mgid, mlid }, no_group);
}

struct wqe *new_wqe(struct ib_qp *qp, u64 wr_id, enum ib_wc_opcode opcode)
{
	struct wqe *w = kzalloc(sizeof(*w), GFP_ATOMIC);

	if (w) {
		INIT_LIST_HEAD(&w->link);
		w->wc = (struct ib_wc){ .wr_id = wr_id, .qp = qp, .opcode = opcode, .port_num = 1 };
	}
	return w;
}

/* Completes posted receives with the messages that have arrived. The bytes are copied out when their owner polls. */
void match_receives(struct qp *qp)
{
	while (!list_empty(&qp->arrived) && !list_empty(&qp->posted)) {
		struct wqe *message = list_first_entry(&qp->arrived, struct wqe, link);
		struct wqe *receive = list_first_entry(&qp->posted, struct wqe, link);

		message->wc.wr_id = receive->wc.wr_id;
		message->num_sge = receive->num_sge;
		memcpy(message->sge, receive->sge, receive->num_sge * sizeof(*receive->sge));
		free_wqe(receive);
		complete_wqe(qp->ib.recv_cq, message);
	}
}

static int post_recv(struct ib_qp *ib, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	struct qp *qp = to(qp, ib);
	unsigned long f;
	struct wqe *w;

	for (; wr; wr = wr->next) {
		w = wr->num_sge <= MAX_SGE ? new_wqe(ib, wr->wr_id, IB_WC_RECV) : NULL;
		if (!w) {
			*bad = wr;
			return -ENOMEM;
		}
		w->num_sge = wr->num_sge;
		memcpy(w->sge, wr->sg_list, wr->num_sge * sizeof(*w->sge));
		spin_lock_irqsave(&fabric_lock, f);
		list_add_tail(&w->link, &qp->posted);
		if (qp->attr.qp_state == IB_QPS_ERR)
			flush_posted(qp);
		match_receives(qp);
		spin_unlock_irqrestore(&fabric_lock, f);
	}
	return 0;
}

const struct ib_device_ops queue_ops = {
	OP(create_cq), OP(destroy_cq), OP(poll_cq), OP(req_notify_cq),
	OP(create_qp), OP(modify_qp), OP(query_qp), OP(destroy_qp),
	OP(attach_mcast), OP(detach_mcast), OP(post_send), OP(post_recv),
	INIT_RDMA_OBJ_SIZE(ib_cq, cq, ib), INIT_RDMA_OBJ_SIZE(ib_qp, qp, ib),
};
