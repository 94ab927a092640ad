// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Sending, and the fabric's rules. A packet goes to the port that has its DLID, whatever its GRH says. That port
 * takes it only in a partition that it shares, and only with a GRH if it requires one.
 *
 * A multicast packet goes to every queue pair that is attached with its MGID and MLID, the sender's too.
 *
 * No adapter has the LIDs from first_made_up_lid up, if that is set. The fabric itself answers an echo to one of those.
 *
 * UD carries sends of up to one MTU, and drops one for which no receive is posted. RC carries sends, RDMA writes and
 * RDMA reads, each as one packet of any size. It never retries, but a message waits for a receive to be posted.
 */
#include <linux/if_ether.h>
#include <linux/kfifo.h>
#include "fakeib.h"

#define GRH_LEN sizeof(struct ib_grh)
#define FIRST_MULTICAST_LID 0xc000
#define FULL_MEMBER 0x8000
#define PRIVILEGED_QKEY 0x80000000

struct packet {
	struct qp *from;
	const struct ib_send_wr *wr;
	const struct rdma_ah_attr *to;
	u32 from_qpn, qpn, qkey, len;
	u16 from_lid, pkey;
	struct ib_grh grh;	/* A UD receive gets it just before the payload. */
	u8 payload[];
};

static DEFINE_KFIFO(tapped, char, 65536);

static unsigned int first_made_up_lid;
module_param(first_made_up_lid, uint, 0600);

static bool is_rc(const struct qp *qp)
{
	return qp->ib.qp_type == IB_QPT_RC;
}

static bool has_grh(const struct packet *p)
{
	return p->to->ah_flags & IB_AH_GRH;
}

static bool is_multicast(const struct packet *p)
{
	return p->to->ib.dlid >= FIRST_MULTICAST_LID;
}

/* An echo is a Get of the CM's class. */
static bool is_echo(const struct packet *p)
{
	const struct ib_mad_hdr *mad = (const void *)p->payload;

	if (is_rc(p->from) || p->qpn != 1 || p->len < sizeof(*mad))
		return false;
	return mad->mgmt_class == IB_MGMT_CLASS_CM && mad->method == IB_MGMT_METHOD_GET;
}

/* The kind under which the tap notes a packet, or NULL. */
static const char *kind_of(const struct packet *p)
{
	const __be16 *ipoib_protocol = (const void *)p->payload;

	if (is_rc(p->from))
		return "rc";
	if (p->qpn == 1)
		return is_echo(p) ? "echo" : NULL;
	if (p->qkey & PRIVILEGED_QKEY)
		return is_multicast(p) ? "multicast" : NULL;
	return p->len >= sizeof(*ipoib_protocol) && *ipoib_protocol == htons(ETH_P_ARP) ? "arp" : NULL;
}

static void tap(const struct packet *p, bool taken)
{
	const char *kind = kind_of(p);
	char line[112];
	int len;

	if (!kind)
		return;
	len = scnprintf(line, sizeof(line), "%s %u %u %u %pI6c %u %u %u %d\n", kind,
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
	if (is_multicast(p))
		return find_group(qp, &p->grh.dgid, p->to->ib.dlid);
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

/* Hands the queue pair a send, or the immediate data of an RDMA write. */
static bool receive_message(struct qp *qp, const struct packet *p, enum ib_wc_opcode opcode)
{
	struct wqe *w;

	if (!is_rc(qp) && list_empty(&qp->posted))
		return false;
	w = new_wqe(&qp->ib, 0, opcode);
	if (!w)
		return false;
	w->wc.byte_len = is_rc(qp) ? p->len : GRH_LEN + p->len;
	if (opcode == IB_WC_RECV) {
		w->data = kmemdup(is_rc(qp) ? (void *)p->payload : &p->grh, w->wc.byte_len, GFP_ATOMIC);
		if (!w->data) {
			kfree(w);
			return false;
		}
	}
	w->wc.src_qp = p->from_qpn;
	w->wc.slid = p->from_lid;
	w->wc.sl = p->to->sl;
	w->wc.pkey_index = pkey_index(qp, p->pkey);
	w->wc.wc_flags = has_grh(p) && !is_rc(qp) ? IB_WC_GRH : 0;
	if (p->wr->opcode == IB_WR_SEND_WITH_INV) {
		w->wc.wc_flags |= IB_WC_WITH_INVALIDATE;
		w->wc.ex.invalidate_rkey = p->wr->ex.invalidate_rkey;
	} else if (p->wr->opcode != IB_WR_SEND) {
		w->wc.wc_flags |= IB_WC_WITH_IMM;
		w->wc.ex.imm_data = p->wr->ex.imm_data;
	}
	list_add_tail(&w->link, &qp->arrived);
	match_receives(qp);
	return true;
}

static bool copy_remote(struct packet *p, enum copy_direction direction)
{
	return !copy_region(rdma_wr(p->wr)->rkey, rdma_wr(p->wr)->remote_addr, p->payload, p->len, direction);
}

static bool receive(struct qp *qp, struct packet *p)
{
	switch (p->wr->opcode) {
	case IB_WR_RDMA_READ:
		return copy_remote(p, FROM_REGION);
	case IB_WR_RDMA_WRITE:
		return copy_remote(p, TO_REGION);
	case IB_WR_RDMA_WRITE_WITH_IMM:
		return copy_remote(p, TO_REGION) && receive_message(qp, p, IB_WC_RECV_RDMA_WITH_IMM);
	default:
		return receive_message(qp, p, IB_WC_RECV);
	}
}

/* Puts what an RDMA read has fetched into the reader's buffers. */
static enum ib_wc_status finish_read(struct packet *p)
{
	const struct ib_sge *s;
	u8 *bytes = p->payload;

	for (s = p->wr->sg_list; s < p->wr->sg_list + p->wr->num_sge; s++) {
		if (copy_region(s->lkey, s->addr, bytes, s->length, TO_REGION))
			return IB_WC_LOC_PROT_ERR;
		bytes += s->length;
	}
	return IB_WC_SUCCESS;
}

/* Turns the echo into the refusal that a peer's kernel would send, and hands that to the sender. */
static void answer_echo(struct packet *p)
{
	struct ib_mad_hdr *mad = (void *)p->payload;

	mad->method = IB_MGMT_METHOD_GET_RESP;
	mad->status = cpu_to_be16(IB_MGMT_MAD_STATUS_UNSUPPORTED_METHOD_ATTRIB);
	swap(p->grh.sgid, p->grh.dgid);
	p->from_lid = p->to->ib.dlid;
	p->from_qpn = p->qpn;
	receive_message(p->from, p, IB_WC_RECV);
}

static enum ib_wc_status deliver(struct packet *p)
{
	bool taken = false;
	struct qp *qp;

	if (first_made_up_lid && p->to->ib.dlid >= first_made_up_lid && is_echo(p)) {
		answer_echo(p);
		return IB_WC_SUCCESS;
	}
	list_for_each_entry(qp, &fabric_qps, link)
		if (is_addressed(qp, p) && accepts(qp, p))
			taken |= receive(qp, p);
	tap(p, taken);
	if (!taken && is_rc(p->from))
		return IB_WC_RETRY_EXC_ERR;
	return p->wr->opcode == IB_WR_RDMA_READ ? finish_read(p) : IB_WC_SUCCESS;
}

static int gather(struct packet *p)
{
	const struct ib_sge *s;
	u8 *bytes = p->payload;

	for (s = p->wr->sg_list; s < p->wr->sg_list + p->wr->num_sge; s++) {
		if (!p->from->ib.uobject)
			memcpy(bytes, (void *)s->addr, s->length);
		else if (copy_from_user(bytes, u64_to_user_ptr(s->addr), s->length))
			return -EINVAL;
		bytes += s->length;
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
	p->from_lid = to(hca, qp->ib.device)->lid;
	p->from_qpn = qp->ib.qp_num;
	if (is_rc(qp)) {
		p->to = &qp->attr.ah_attr;
		p->qpn = qp->attr.dest_qp_num;
	} else {
		const struct ib_ud_wr *wr = ud_wr(p->wr);

		p->to = &to(ah, wr->ah)->attr;
		p->qpn = wr->remote_qpn;
		p->qkey = wr->remote_qkey & PRIVILEGED_QKEY ? qp->attr.qkey : wr->remote_qkey;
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

static struct packet *new_packet(struct qp *qp, const struct ib_send_wr *wr)
{
	struct packet *p;
	u64 len = 0;
	int i, err;

	for (i = 0; i < wr->num_sge; i++)
		len += wr->sg_list[i].length;
	if (len > (is_rc(qp) ? MAX_MESSAGE : MTU))
		return ERR_PTR(-EINVAL);
	p = kmalloc(struct_size(p, payload, len), GFP_ATOMIC);
	if (!p)
		return ERR_PTR(-ENOMEM);
	*p = (struct packet){ .from = qp, .wr = wr, .len = len };
	err = address(p);
	if (!err && wr->opcode != IB_WR_RDMA_READ)
		err = gather(p);
	if (err) {
		kfree(p);
		return ERR_PTR(err);
	}
	return p;
}

/* The opcode with which a work request completes, or -1 if the adapter has no such operation. */
static int completion_opcode(enum ib_wr_opcode opcode)
{
	switch (opcode) {
	case IB_WR_SEND:
	case IB_WR_SEND_WITH_IMM:
	case IB_WR_SEND_WITH_INV:
		return IB_WC_SEND;
	case IB_WR_RDMA_WRITE:
	case IB_WR_RDMA_WRITE_WITH_IMM:
		return IB_WC_RDMA_WRITE;
	case IB_WR_RDMA_READ:
		return IB_WC_RDMA_READ;
	case IB_WR_REG_MR:
		return IB_WC_REG_MR;
	case IB_WR_LOCAL_INV:
		return IB_WC_LOCAL_INV;
	default:
		return -1;
	}
}

static int send_one(struct qp *qp, const struct ib_send_wr *wr)
{
	int opcode = completion_opcode(wr->opcode);
	bool known = is_rc(qp) ? opcode >= 0 : opcode == IB_WC_SEND;
	bool flushed = qp->attr.qp_state == IB_QPS_ERR;
	/* These send nothing, and have nothing to do: a region is valid from the moment that it is mapped. */
	bool local = opcode == IB_WC_REG_MR || opcode == IB_WC_LOCAL_INV;
	struct packet *p = NULL;
	unsigned long f;
	struct wqe *w;

	if (!flushed && (!known || qp->attr.qp_state != IB_QPS_RTS))
		return -EINVAL;
	if (!flushed && !local)
		p = new_packet(qp, wr);
	if (IS_ERR(p))
		return PTR_ERR(p);
	w = new_wqe(&qp->ib, wr->wr_id, opcode);
	if (!w) {
		kfree(p);
		return -ENOMEM;
	}
	spin_lock_irqsave(&fabric_lock, f);
	to(cq, qp->ib.send_cq)->empty_polls = 0;
	if (flushed)
		w->wc.status = IB_WC_WR_FLUSH_ERR;
	if (p) {
		w->wc.status = deliver(p);
		w->wc.byte_len = p->len;
	}
	if (w->wc.status || qp->signal_all || wr->send_flags & IB_SEND_SIGNALED)
		complete_wqe(qp->ib.send_cq, w);
	else
		kfree(w);
	spin_unlock_irqrestore(&fabric_lock, f);
	kfree(p);
	return 0;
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
