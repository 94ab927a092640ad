// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Sending, and the fabric's rules. A packet goes to the port that has its DLID, whatever its GRH says. That port
 * takes it only in a partition that it shares, and only with a GRH if it requires one.
 *
 * UD carries sends. RC carries sends and RDMA writes with immediate data, of up to one MTU, and never retries.
 */
#include <linux/kfifo.h>
#include "fakeib.h"

#define GRH_LEN sizeof(struct ib_grh)
#define FIRST_MULTICAST_LID 0xc000
#define FULL_MEMBER 0x8000

struct packet {
	struct qp *from;
	const struct ib_send_wr *wr;
	const struct rdma_ah_attr *to;
	u32 qpn, qkey, len;
	u16 pkey;
	struct ib_grh grh;
	u8 payload[MTU];
};

static DEFINE_KFIFO(tapped, char, 65536);

static bool is_rc(const struct qp *qp)
{
	return qp->ib.qp_type == IB_QPT_RC;
}

static bool has_grh(const struct packet *p)
{
	return p->to->ah_flags & IB_AH_GRH;
}

/* Notes RC packets, and Gets of the CM's class, which are echoes. */
static void tap(const struct packet *p, bool taken)
{
	const struct ib_mad_hdr *mad = (const void *)p->payload;
	bool echo = p->qpn == 1 && mad->mgmt_class == IB_MGMT_CLASS_CM && mad->method == IB_MGMT_METHOD_GET;
	char line[96];
	int len;

	if (!echo && !is_rc(p->from))
		return;
	len = scnprintf(line, sizeof(line), "%s %u %u %u %pI6c %u %u %u %d\n", echo ? "echo" : "rc",
			to(hca, p->from->ib.device)->lid, p->from->ib.qp_num, p->to->ib.dlid, &p->grh.dgid,
			p->pkey, p->to->sl, p->len, taken);
	if (kfifo_avail(&tapped) >= len)
		kfifo_in(&tapped, line, len);
}

/* Each read of /sys/module/fakeib/parameters/tap takes up to a page of what was noted. */
static int read_tap(char *page, const struct kernel_param *kp)
{
	return kfifo_out_spinlocked(&tapped, page, PAGE_SIZE - 1, &fabric_lock);
}
module_param_call(tap, NULL, read_tap, NULL, 0400);

/* The index under which a queue pair takes this P_Key, or -1. QP1 is in all its port's partitions. */
static int pkey_index(const struct qp *qp, u16 pkey)
{
	const u16 *table = to(hca, qp->ib.device)->pkeys;
	int i;

	for (i = 0; i < PKEYS; i++) {
		bool same = (pkey & ~FULL_MEMBER) && !((pkey ^ table[i]) & ~FULL_MEMBER);

		if (same && (pkey | table[i]) & FULL_MEMBER && (qp->ib.qp_num == 1 || i == qp->attr.pkey_index))
			return i;
	}
	return -1;
}

static bool is_addressed(struct qp *qp, const struct packet *p)
{
	if (p->to->ib.dlid >= FIRST_MULTICAST_LID)
		return p->grh.dgid.raw[0] == 0xff && find_group(qp, &p->grh.dgid);
	return p->to->ib.dlid == to(hca, qp->ib.device)->lid && p->qpn == qp->ib.qp_num;
}

static bool accepts(const struct qp *qp, const struct packet *p)
{
	if (to(hca, p->from->ib.device)->down || to(hca, qp->ib.device)->down || qp->attr.qp_state < IB_QPS_RTR)
		return false;
	if (pkey_index(qp, p->pkey) < 0 || (rdma_is_grh_required(qp->ib.device, 1) && !has_grh(p)))
		return false;
	if (is_rc(qp) != is_rc(p->from))
		return false;
	return is_rc(qp) ? qp->attr.dest_qp_num == p->from->ib.qp_num : qp->attr.qkey == p->qkey;
}

/* Completes the queue pair's next receive. The bytes are copied out when its owner polls. */
static bool receive(struct qp *qp, const struct packet *p)
{
	struct wqe *w = list_first_entry_or_null(&qp->posted, struct wqe, link);

	if (!w)
		return false;
	w->wc.byte_len = is_rc(qp) ? p->len : GRH_LEN + p->len;
	w->data = kmemdup(is_rc(qp) ? (void *)p->payload : &p->grh, w->wc.byte_len, GFP_ATOMIC);
	if (!w->data)
		return false;
	w->wc.src_qp = p->from->ib.qp_num;
	w->wc.slid = to(hca, p->from->ib.device)->lid;
	w->wc.sl = p->to->sl;
	w->wc.pkey_index = pkey_index(qp, p->pkey);
	w->wc.wc_flags = has_grh(p) && !is_rc(qp) ? IB_WC_GRH : 0;
	if (p->wr->opcode != IB_WR_SEND) {
		w->wc.wc_flags |= IB_WC_WITH_IMM;
		w->wc.ex.imm_data = p->wr->ex.imm_data;
	}
	if (p->wr->opcode == IB_WR_RDMA_WRITE_WITH_IMM) {
		w->wc.opcode = IB_WC_RECV_RDMA_WITH_IMM;
		w->sge[0] = (struct ib_sge){ .addr = rdma_wr(p->wr)->remote_addr, .length = p->len };
		w->num_sge = 1;
	}
	complete_wqe(qp->ib.recv_cq, w);
	return true;
}

static bool deliver(const struct packet *p)
{
	bool taken = false;
	struct qp *qp;

	list_for_each_entry(qp, &fabric_qps, link)
		if (is_addressed(qp, p) && accepts(qp, p))
			taken |= receive(qp, p);
	tap(p, taken);
	return taken;
}

static int gather(struct packet *p)
{
	int i;

	for (i = 0; i < p->wr->num_sge; i++) {
		const struct ib_sge *s = &p->wr->sg_list[i];

		if (s->length > MTU - p->len)
			return -EINVAL;
		if (!p->from->ib.uobject)
			memcpy(p->payload + p->len, (void *)s->addr, s->length);
		else if (copy_from_user(p->payload + p->len, u64_to_user_ptr(s->addr), s->length))
			return -EINVAL;
		p->len += s->length;
	}
	return 0;
}

static int address(struct packet *p)
{
	const struct qp *qp = p->from;
	u16 index = qp->ib.qp_num == 1 ? ud_wr(p->wr)->pkey_index : qp->attr.pkey_index;

	if (index >= PKEYS)
		return -EINVAL;
	p->pkey = to(hca, qp->ib.device)->pkeys[index];
	if (is_rc(qp)) {
		p->to = &qp->attr.ah_attr;
		p->qpn = qp->attr.dest_qp_num;
	} else {
		const struct ib_ud_wr *wr = ud_wr(p->wr);

		p->to = &to(ah, wr->ah)->attr;
		p->qpn = wr->remote_qpn;
		p->qkey = wr->remote_qkey & 0x80000000 ? qp->attr.qkey : wr->remote_qkey;
	}
	if (has_grh(p)) {
		p->grh.version_tclass_flow = cpu_to_be32(6 << 28);
		p->grh.paylen = cpu_to_be16(p->len);
		p->grh.next_hdr = 0x1b;
		p->grh.hop_limit = p->to->grh.hop_limit;
		p->grh.sgid = gid_of(qp->ib.device);
		p->grh.dgid = p->to->grh.dgid;
	}
	return 0;
}

static bool can_send(const struct qp *qp, enum ib_wr_opcode opcode)
{
	bool known = opcode == IB_WR_SEND || opcode == IB_WR_SEND_WITH_IMM ||
		     (opcode == IB_WR_RDMA_WRITE_WITH_IMM && is_rc(qp));

	return known && qp->attr.qp_state == IB_QPS_RTS;
}

static int send_one(struct qp *qp, const struct ib_send_wr *wr)
{
	bool write = wr->opcode == IB_WR_RDMA_WRITE_WITH_IMM;
	struct wqe *w = new_wqe(&qp->ib, wr->wr_id, write ? IB_WC_RDMA_WRITE : IB_WC_SEND);
	struct packet *p = kzalloc(sizeof(*p), GFP_ATOMIC);
	bool flushed = qp->attr.qp_state == IB_QPS_ERR;
	int err = -ENOMEM;
	unsigned long f;

	if (!w || !p)
		goto out;
	p->from = qp;
	p->wr = wr;
	if (flushed)
		err = 0;
	else
		err = can_send(qp, wr->opcode) ? gather(p) ?: address(p) : -EINVAL;
	if (err)
		goto out;
	spin_lock_irqsave(&fabric_lock, f);
	if (flushed)
		w->wc.status = IB_WC_WR_FLUSH_ERR;
	else if (!deliver(p) && is_rc(qp))
		w->wc.status = IB_WC_RETRY_EXC_ERR;
	if (w->wc.status || qp->signal_all || wr->send_flags & IB_SEND_SIGNALED) {
		complete_wqe(qp->ib.send_cq, w);
		w = NULL;
	}
	spin_unlock_irqrestore(&fabric_lock, f);
out:
	kfree(p);
	kfree(w);
	return err;
}

int post_send(struct ib_qp *ib, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	int err;

	for (; wr; wr = wr->next) {
		err = send_one(to(qp, ib), wr);
		if (err) {
			*bad = wr;
			return err;
		}
	}
	return 0;
}
