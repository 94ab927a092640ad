// SPDX-License-Identifier: GPL-2.0 OR MIT
/* The adapters: what they report, and the controls through which a test changes them. */
#include "fakeib.h"

#define MAX_HCAS 8

struct ctx { struct ib_ucontext ib; };
struct pd { struct ib_pd ib; };

static uint hcas = 5;
module_param(hcas, uint, 0444);
static struct hca *fabric[MAX_HCAS];

static int query_device(struct ib_device *dev, struct ib_device_attr *a, struct ib_udata *u)
{
	*a = (struct ib_device_attr){
		.sys_image_guid = dev->node_guid, .max_mr_size = ~0ull, .page_size_cap = PAGE_SIZE,
		.max_qp = 1024, .max_qp_wr = 16384, .max_send_sge = MAX_SGE, .max_recv_sge = MAX_SGE,
		.max_cq = 1024, .max_cqe = 65536, .max_mr = 65536, .max_pd = 1024, .max_ah = 65536,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .max_sge_rd = MAX_SGE,
		/* NFS and NVMe-oF register their buffers with work requests. */
		.device_cap_flags = IB_DEVICE_MEM_MGT_EXTENSIONS | IB_DEVICE_RC_RNR_NAK_GEN,
		.max_fast_reg_page_list_len = MAX_MESSAGE / PAGE_SIZE,
		.max_mcast_grp = MAX_GROUPS, .max_mcast_qp_attach = 64, .max_pkeys = PKEYS,
	};
	return 0;
}

static int query_port(struct ib_device *dev, u32 port, struct ib_port_attr *a)
{
	struct hca *h = to(hca, dev);

	a->state = h->down ? IB_PORT_DOWN : IB_PORT_ACTIVE;
	a->phys_state = h->down ? IB_PORT_PHYS_STATE_POLLING : IB_PORT_PHYS_STATE_LINK_UP;
	a->max_mtu = a->active_mtu = IB_MTU_4096;
	a->gid_tbl_len = 1;
	a->pkey_tbl_len = PKEYS;
	a->max_msg_sz = MAX_MESSAGE;
	a->lid = h->lid;
	a->sm_lid = 1;
	a->subnet_prefix = SUBNET_PREFIX;
	a->subnet_timeout = 14;
	a->max_vl_num = 1;
	a->active_width = IB_WIDTH_4X;
	a->active_speed = IB_SPEED_QDR;
	return 0;
}

static int get_port_immutable(struct ib_device *dev, u32 port, struct ib_port_immutable *i)
{
	i->gid_tbl_len = 1;
	i->pkey_tbl_len = PKEYS;
	i->core_cap_flags = RDMA_CORE_PORT_IBA_IB & ~RDMA_CORE_CAP_IB_SMI;
	i->max_mad_size = IB_MGMT_MAD_SIZE;
	return 0;
}

static int query_gid(struct ib_device *dev, u32 port, int index, union ib_gid *gid)
{
	*gid = gid_of(dev);
	return 0;
}

static int query_pkey(struct ib_device *dev, u32 port, u16 index, u16 *pkey)
{
	if (index >= PKEYS)
		return -EINVAL;
	*pkey = to(hca, dev)->pkeys[index];
	return 0;
}

static int modify_port(struct ib_device *d, u32 p, int m, struct ib_port_modify *a) { return 0; }
static int alloc_ucontext(struct ib_ucontext *c, struct ib_udata *u) { return 0; }
static void dealloc_ucontext(struct ib_ucontext *c) { }
/* As with mlx5, having this lets an adapter in use be removed, or moved to another namespace. */
static void disassociate_ucontext(struct ib_ucontext *c) { }
static int pd_noop(struct ib_pd *pd, struct ib_udata *u) { return 0; }
static int destroy_ah(struct ib_ah *ah, u32 flags) { return 0; }

static int create_ah(struct ib_ah *ah, struct rdma_ah_init_attr *init, struct ib_udata *u)
{
	to(ah, ah)->attr = *init->ah_attr;
	to(ah, ah)->attr.grh.sgid_attr = NULL;
	return 0;
}

static int query_ah(struct ib_ah *ah, struct rdma_ah_attr *attr)
{
	*attr = to(ah, ah)->attr;
	return 0;
}

/* echo "ADAPTER EVENT [LID]" >/sys/module/fakeib/parameters/event; EVENT is an enum ib_event_type. */
static int raise_event(const char *text, const struct kernel_param *kp)
{
	struct ib_event ev = { .element.port_num = 1 };
	uint n, type, lid = 0;

	if (sscanf(text, "%u %u %u", &n, &type, &lid) < 2 || n >= MAX_HCAS || !fabric[n])
		return -EINVAL;
	if (type == IB_EVENT_PORT_ERR || type == IB_EVENT_PORT_ACTIVE)
		fabric[n]->down = type == IB_EVENT_PORT_ERR;
	if (lid)
		fabric[n]->lid = lid;
	ev.device = &fabric[n]->ib;
	ev.event = type;
	ib_dispatch_event(&ev);
	return 0;
}
module_param_call(event, raise_event, NULL, NULL, 0200);

/*
 * echo "ADAPTER NAME VALUE" >/sys/module/fakeib/parameters/set changes the port, and raises no event.
 * NAME is lid, pkey (the second of the table) or grh (1 if it is required, as on a virtual function).
 */
static int set_attribute(const char *text, const struct kernel_param *kp)
{
	char name[8];
	uint n, value;
	u32 *flags;

	if (sscanf(text, "%u %7s %u", &n, name, &value) != 3 || n >= MAX_HCAS || !fabric[n])
		return -EINVAL;
	flags = &fabric[n]->ib.port_data[1].immutable.core_cap_flags;
	if (!strcmp(name, "lid"))
		fabric[n]->lid = value;
	else if (!strcmp(name, "pkey"))
		fabric[n]->pkeys[1] = value;
	else if (!strcmp(name, "grh") && value)
		*flags |= RDMA_CORE_CAP_IB_GRH_REQUIRED;
	else if (!strcmp(name, "grh"))
		*flags &= ~RDMA_CORE_CAP_IB_GRH_REQUIRED;
	else
		return -EINVAL;
	return 0;
}
module_param_call(set, set_attribute, NULL, NULL, 0200);

static const struct ib_device_ops ops = {
	.owner = THIS_MODULE, .driver_id = RDMA_DRIVER_HFI1, .uverbs_abi_ver = 1,
	.alloc_pd = pd_noop, .dealloc_pd = pd_noop, .create_user_ah = create_ah,
	OP(query_device), OP(query_port), OP(get_port_immutable), OP(query_gid), OP(query_pkey),
	OP(modify_port), OP(alloc_ucontext), OP(dealloc_ucontext), OP(disassociate_ucontext),
	OP(create_ah), OP(query_ah), OP(destroy_ah),
	INIT_RDMA_OBJ_SIZE(ib_ucontext, ctx, ib), INIT_RDMA_OBJ_SIZE(ib_pd, pd, ib),
	INIT_RDMA_OBJ_SIZE(ib_ah, ah, ib),
};

static struct device *parent;	/* IPoIB wants one */

static void fakeib_exit(void)
{
	int n;

	for (n = MAX_HCAS; n--;)
		if (fabric[n]) {
			ib_unregister_device(&fabric[n]->ib);
			ib_dealloc_device(&fabric[n]->ib);
		}
	root_device_unregister(parent);
}

static int __init fakeib_init(void)
{
	struct hca *h;
	int n, err = 0;

	parent = root_device_register("fakeib");
	if (IS_ERR(parent))
		return PTR_ERR(parent);
	for (n = 0; !err && n < min_t(uint, hcas, MAX_HCAS); n++) {
		h = ib_alloc_device(hca, ib);
		if (!h) {
			err = -ENOMEM;
			break;
		}
		h->lid = n + 1;
		h->pkeys[0] = 0xffff;
		h->pkeys[1] = 0x8001;
		h->ib.node_type = RDMA_NODE_IB_CA;
		h->ib.node_guid = cpu_to_be64((2ull << 48) + h->lid);
		h->ib.phys_port_cnt = 1;
		h->ib.num_comp_vectors = 1;
		h->ib.dev.parent = parent;
		h->ib.uverbs_cmd_mask |= BIT_ULL(IB_USER_VERBS_CMD_POST_SEND) |
			BIT_ULL(IB_USER_VERBS_CMD_POST_RECV) | BIT_ULL(IB_USER_VERBS_CMD_POLL_CQ) |
			BIT_ULL(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);
		ib_set_device_ops(&h->ib, &ops);
		ib_set_device_ops(&h->ib, &memory_ops);
		ib_set_device_ops(&h->ib, &queue_ops);
		err = ib_register_device(&h->ib, "fakeib%d", NULL);
		if (err)
			ib_dealloc_device(&h->ib);
		else
			fabric[n] = h;
	}
	if (err)
		fakeib_exit();
	return err;
}

module_init(fakeib_init);
module_exit(fakeib_exit);
MODULE_DESCRIPTION("In-memory InfiniBand fabric for tests");
MODULE_LICENSE("Dual MIT/GPL");
