/*
 * InfiniBand adapters for unmodified programs, as an LD_PRELOAD library.
 * It stands in for /dev/infiniband/umadN (libibumad itself is the real one) and
 * for the verbs that datagram users need. Port facts come from the host's sysfs
 * tree, which port.py writes; packets and events travel over wire.py.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_mad.h>
#include <stdarg.h>

#include "frame.h"

#undef ibv_query_port
#undef ibv_reg_mr

#define DEVICE "/sys/class/infiniband/%s"
#define PORT DEVICE "/ports/%d"
#define UMAD "/dev/infiniband/umad"
#define MAX_DEVICES 4
#define GIDS 8
#define PKEYS 32
#define GRH_SIZE 40
#define MAD_SIZE 256
#define MAX_FD 65536
#define NEXT(name) static typeof(name) *next; if (!next) next = dlsym(RTLD_NEXT, #name)

/* ---- sysfs ---- */

/* The first line of a file, in a buffer that lasts until this thread's next call; NULL if there is none. */
static char *sysfs_line(const char *format, ...)
{
	static __thread char line[64];
	char path[256];
	va_list args;

	va_start(args, format);
	vsnprintf(path, sizeof path, format, args);
	va_end(args);
	FILE *file = fopen(path, "re");
	if (!file)
		return NULL;
	char *found = fgets(line, sizeof line, file);
	fclose(file);
	return found ? strtok_r(line, "\n", &found) : NULL;
}

static unsigned as_number(const char *line) { return line ? strtoul(line, NULL, 0) : 0; }

static int as_words(void *out, int count, const char *line)
{
	for (int i = 0; line && i < count; i++)
		((__be16 *)out)[i] = htobe16(strtoul(line + 5 * i, NULL, 16));
	return line ? 0 : -1;
}

/* What a real adapter does by a firmware command waits here, for as long as a test has the adapter hang. */
static void firmware(const char *device)
{
	while (sysfs_line(DEVICE "/lab_hung", device))
		usleep(10000);
}

/* ---- the umad character device ---- */

static unsigned char umad_agents[MAX_FD]; /* 0: another kind of file; else 1 + agents so far */

static int is_umad(int fd) { return fd >= 0 && fd < MAX_FD && umad_agents[fd]; }

static int open_umad(int index, int flags)
{
	char *node = sysfs_line("/sys/class/infiniband_mad/umad%d/lab_node", index);
	int fd = node ? wire_connect(getenv("LAB_OBSERVER") ? "observer" : "umad", node, 0) : -1;
	if (fd >= 0) {
		umad_agents[fd] = 1;
		fcntl(fd, F_SETFL, flags & O_NONBLOCK);
	}
	return fd;
}

#define OPEN(name) \
	int name(const char *path, int flags, ...) \
	{ \
		NEXT(name); \
		va_list args; \
		va_start(args, flags); \
		mode_t mode = va_arg(args, mode_t); \
		va_end(args); \
		return strncmp(path, UMAD, strlen(UMAD)) ? next(path, flags, mode) : \
			open_umad(atoi(path + strlen(UMAD)), flags); \
	}
OPEN(open)
OPEN(open64)

int close(int fd)
{
	NEXT(close);
	if (is_umad(fd))
		umad_agents[fd] = 0;
	return next(fd);
}

int ioctl(int fd, unsigned long request, ...)
{
	NEXT(ioctl);
	va_list args;
	va_start(args, request);
	void *arg = va_arg(args, void *);
	va_end(args);
	if (!is_umad(fd))
		return next(fd, request, arg);

	struct { uint32_t id, class; uint64_t methods[2]; } agent = { umad_agents[fd] - 1 };
	if (request == IB_USER_MAD_ENABLE_PKEY)
		return 0;
	if (request == IB_USER_MAD_UNREGISTER_AGENT)
		return send_frame(fd, UNREGISTER, arg, 4);
	if (request == IB_USER_MAD_REGISTER_AGENT) {
		struct ib_user_mad_reg_req *req = arg;
		agent.class = req->mgmt_class;
		memcpy(agent.methods, req->method_mask, sizeof agent.methods);
	} else if (request == IB_USER_MAD_REGISTER_AGENT2) {
		struct ib_user_mad_reg_req2 *req = arg;
		agent.class = req->mgmt_class;
		memcpy(agent.methods, req->method_mask, sizeof agent.methods);
	} else {
		return next(fd, request, arg);
	}
	*(uint32_t *)arg = agent.id;
	umad_agents[fd]++;
	return send_frame(fd, REGISTER, &agent, sizeof agent);
}

ssize_t write(int fd, const void *buf, size_t size)
{
	NEXT(write);
	if (!is_umad(fd))
		return next(fd, buf, size);
	return send_frame(fd, MAD, buf, size) ? -1 : (ssize_t)size;
}

/* As in the kernel, a reply too long for the buffer stays queued and gives ENOSPC. */
ssize_t read(int fd, void *buf, size_t size)
{
	NEXT(read);
	struct frame frame;

	if (!is_umad(fd))
		return next(fd, buf, size);
	ssize_t n = recv(fd, &frame, sizeof frame, MSG_PEEK);
	if (n != sizeof frame) {
		if (n >= 0)
			errno = n ? EAGAIN : EIO;
		return -1;
	}
	if (frame.length > size) {
		char first[sizeof frame + sizeof(struct ib_user_mad_hdr) + MAD_SIZE];
		errno = EINVAL;
		if (size >= sizeof first - sizeof frame) {
			recv(fd, first, sizeof first, MSG_PEEK);
			memcpy(buf, first + sizeof frame, sizeof first - sizeof frame);
			errno = ENOSPC;
		}
		return -1;
	}
	if (recv_all(fd, &frame, sizeof frame) || recv_all(fd, buf, frame.length))
		return -1;
	return frame.length;
}

/* ---- device and port ---- */

static struct ibv_device devices[MAX_DEVICES];

static int is_present(struct ibv_device *dev) { return !access(dev->ibdev_path, F_OK); }

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof *list);
	int found = 0;

	for (int i = 0; i < MAX_DEVICES; i++) {
		struct ibv_device dev = { .node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB };
		sprintf(dev.name, "lab%d", i);
		sprintf(dev.dev_name, "uverbs%d", i);
		sprintf(dev.ibdev_path, DEVICE, dev.name);
		devices[i] = dev;
		if (is_present(&dev))
			list[found++] = &devices[i];
	}
	if (count)
		*count = found;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *dev) { return dev->name; }
int ibv_get_device_index(struct ibv_device *dev) { return dev - devices; }

__be64 ibv_get_device_guid(struct ibv_device *dev)
{
	__be64 guid = 0;
	as_words(&guid, 4, sysfs_line(DEVICE "/node_guid", dev->name));
	return guid;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	firmware(context->device->name);
	*attr = (struct ibv_device_attr){
		.node_guid = ibv_get_device_guid(context->device), .max_pkeys = PKEYS,
		.max_qp = 1024, .max_qp_wr = 16384, .max_sge = 1, .max_cq = 1024, .max_cqe = 65536,
	};
	while (sysfs_line(PORT "/state", context->device->name, attr->phys_port_cnt + 1))
		attr->phys_port_cnt++;
	return is_present(context->device) ? 0 : (errno = EIO);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
	firmware(context->device->name);
	const char *name = context->device->name, *layer = sysfs_line(PORT "/link_layer", name, port);

	if (!layer)
		return errno = is_present(context->device) ? EINVAL : EIO;
	struct ibv_port_attr attr = {
		.max_mtu = IBV_MTU_2048, .active_mtu = IBV_MTU_2048, .gid_tbl_len = GIDS,
		.pkey_tbl_len = PKEYS, .subnet_timeout = 18, .phys_state = 5,
		.link_layer = strcmp(layer, "Ethernet") ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
	};
	attr.state = as_number(sysfs_line(PORT "/state", name, port));
	attr.lid = as_number(sysfs_line(PORT "/lid", name, port));
	attr.sm_lid = as_number(sysfs_line(PORT "/sm_lid", name, port));
	attr.sm_sl = as_number(sysfs_line(PORT "/sm_sl", name, port));
	attr.lmc = as_number(sysfs_line(PORT "/lid_mask_count", name, port));
	attr.active_width = as_number(sysfs_line(PORT "/lab_width", name, port));
	attr.active_speed = as_number(sysfs_line(PORT "/lab_speed", name, port));
	memcpy(out, &attr, offsetof(struct ibv_port_attr, port_cap_flags2));
	return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	firmware(context->device->name);
	*gid = (union ibv_gid){};
	as_words(gid, 8, sysfs_line(PORT "/gids/%d", context->device->name, port, index));
	return is_present(context->device) && index < GIDS ? 0 : -1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	firmware(context->device->name);
	*pkey = htobe16(as_number(sysfs_line(PORT "/pkeys/%d", context->device->name, port, index)));
	return index < PKEYS ? 0 : -1;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	__be16 entry;
	for (int index = 0; !ibv_query_pkey(context, port, index, &entry); index++)
		if (entry == pkey)
			return index;
	return -1;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	struct { struct frame frame; uint32_t type, port; } message;
	if (recv(context->async_fd, &message, sizeof message, MSG_WAITALL) != sizeof message)
		return -1;
	*event = (struct ibv_async_event){ .element.port_num = message.port, .event_type = message.type };
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

/* ---- datagram queue pairs ---- */

struct datagram { /* outbound: the destination; inbound: the source */
	uint32_t qpn, qkey;
	uint16_t lid, pkey_index;
	uint8_t sl, has_grh, padding[2];
	union ibv_gid dgid, sgid;
	char payload[];
};

struct channel { struct ibv_comp_channel verbs; int notify_fd; };
struct ah { struct ibv_ah verbs; struct ibv_ah_attr attr; };
struct cq { struct ibv_cq verbs; struct ibv_wc *ring; unsigned head, tail; int armed; };
struct posted { uint64_t wr_id; struct ibv_sge sge; };
struct qp {
	struct ibv_qp verbs;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	struct posted *ring;
	unsigned head, tail;
	int wire;
	pthread_t receiver;
};

static void complete(struct ibv_cq *verbs, struct ibv_wc wc)
{
	struct cq *cq = (struct cq *)verbs;
	pthread_mutex_lock(&verbs->mutex);
	if (cq->tail - cq->head < (unsigned)verbs->cqe)
		cq->ring[cq->tail++ % verbs->cqe] = wc;
	if (cq->armed && verbs->channel)
		write(((struct channel *)verbs->channel)->notify_fd, &verbs, sizeof verbs);
	cq->armed = 0;
	pthread_mutex_unlock(&verbs->mutex);
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *wc)
{
	struct cq *cq = (struct cq *)verbs;
	int count = 0;
	pthread_mutex_lock(&verbs->mutex);
	while (count < most && cq->head != cq->tail)
		wc[count++] = cq->ring[cq->head++ % verbs->cqe];
	pthread_mutex_unlock(&verbs->mutex);
	return count;
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
	pthread_mutex_lock(&verbs->mutex);
	((struct cq *)verbs)->armed = 1;
	pthread_mutex_unlock(&verbs->mutex);
	return 0;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)verbs;
	unsigned depth = qp->init.cap.max_recv_wr;
	pthread_mutex_lock(&verbs->mutex);
	for (; wr && qp->tail - qp->head < depth; wr = wr->next)
		qp->ring[qp->tail++ % depth] = (struct posted){ wr->wr_id, wr->sg_list[0] };
	pthread_mutex_unlock(&verbs->mutex);
	*bad = wr;
	return wr ? ENOMEM : 0;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = (struct qp *)verbs;
	for (; wr; wr = wr->next) {
		struct ibv_ah_attr *to = &((struct ah *)wr->wr.ud.ah)->attr;
		size_t size = sizeof(struct datagram) + wr->sg_list[0].length;
		struct datagram *out = alloca(size);
		*out = (struct datagram){
			.qpn = wr->wr.ud.remote_qpn, .lid = to->dlid, .pkey_index = qp->attr.pkey_index,
			.qkey = wr->wr.ud.remote_qkey >> 31 ? qp->attr.qkey : wr->wr.ud.remote_qkey,
			.sl = to->sl, .has_grh = to->is_global, .dgid = to->grh.dgid,
		};
		memcpy(out->payload, (void *)wr->sg_list[0].addr, wr->sg_list[0].length);
		pthread_mutex_lock(&verbs->mutex);
		send_frame(qp->wire, DATAGRAM, out, size);
		pthread_mutex_unlock(&verbs->mutex);
		if (qp->init.sq_sig_all || wr->send_flags & IBV_SEND_SIGNALED)
			complete(verbs->send_cq, (struct ibv_wc){
				.wr_id = wr->wr_id, .opcode = IBV_WC_SEND, .qp_num = verbs->qp_num });
	}
	return 0;
}

/* Like hardware, drop what has the wrong Q_Key or finds no posted buffer. */
static void *receive(void *arg)
{
	struct qp *qp = arg;
	struct frame frame;
	char buffer[sizeof(struct datagram) + 4096];
	struct datagram *in = (struct datagram *)buffer;

	while (!recv_all(qp->wire, &frame, sizeof frame) && frame.length <= sizeof buffer &&
	       !recv_all(qp->wire, buffer, frame.length)) {
		struct posted posted = {};
		size_t size = frame.length - sizeof *in;
		pthread_mutex_lock(&qp->verbs.mutex);
		if (in->qkey == qp->attr.qkey && qp->head != qp->tail)
			posted = qp->ring[qp->head++ % qp->init.cap.max_recv_wr];
		pthread_mutex_unlock(&qp->verbs.mutex);
		if (!posted.sge.addr)
			continue;
		struct ibv_wc wc = {
			.wr_id = posted.wr_id, .opcode = IBV_WC_RECV, .byte_len = GRH_SIZE + size,
			.qp_num = qp->verbs.qp_num, .src_qp = in->qpn, .slid = in->lid, .sl = in->sl,
			.wc_flags = in->has_grh ? IBV_WC_GRH : 0,
		};
		if (GRH_SIZE + size > posted.sge.length) {
			wc.status = IBV_WC_LOC_LEN_ERR;
		} else {
			*(struct ibv_grh *)posted.sge.addr = (struct ibv_grh){ .sgid = in->sgid, .dgid = in->dgid };
			memcpy((char *)posted.sge.addr + GRH_SIZE, in->payload, size);
		}
		complete(qp->verbs.recv_cq, wc);
	}
	return NULL;
}

#define NEW(type, ...) ({ type *made = malloc(sizeof(type)); *made = (type){ __VA_ARGS__ }; made; })

struct ibv_context *ibv_open_device(struct ibv_device *dev)
{
	firmware(dev->name);
	char adapter[128];
	snprintf(adapter, sizeof adapter, "%s/%s", getenv("LAB_HOST"), dev->name);
	int events = is_present(dev) ? wire_connect("events", adapter, 0) : -1;
	if (events < 0)
		return NULL;
	return NEW(struct ibv_context, .device = dev, .cmd_fd = -1, .num_comp_vectors = 1, .async_fd = events,
		   .ops = { .poll_cq = poll_cq, .req_notify_cq = req_notify_cq,
			    .post_send = post_send, .post_recv = post_recv });
}

int ibv_close_device(struct ibv_context *context)
{
	firmware(context->device->name);
	close(context->async_fd);
	free(context);
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	firmware(context->device->name);
	return NEW(struct ibv_pd, .context = context);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	firmware(pd->context->device->name);
	free(pd);
	return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	firmware(pd->context->device->name);
	return NEW(struct ibv_mr, .context = pd->context, .pd = pd, .addr = addr, .length = length, .lkey = 1);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
	return ibv_reg_mr(pd, addr, length, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	firmware(mr->context->device->name);
	free(mr);
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	return &NEW(struct ah, .verbs = { .context = pd->context, .pd = pd }, .attr = *attr)->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah) { free(ah); return 0; }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	int ends[2];
	if (pipe2(ends, O_CLOEXEC))
		return NULL;
	return &NEW(struct channel, .verbs = { .context = context, .fd = ends[0] }, .notify_fd = ends[1])->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	close(channel->fd);
	close(((struct channel *)channel)->notify_fd);
	free(channel);
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	firmware(context->device->name);
	return &NEW(struct cq, .ring = calloc(depth, sizeof(struct ibv_wc)),
		    .verbs = { .context = context, .channel = channel, .cq_context = cq_context, .cqe = depth })->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	firmware(cq->context->device->name);
	free(((struct cq *)cq)->ring);
	free(cq);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	if (read(channel->fd, cq, sizeof *cq) != sizeof *cq)
		return -1;
	*cq_context = (*cq)->cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	firmware(pd->context->device->name);
	static unsigned made_so_far;
	if (init->qp_type != IBV_QPT_UD) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	uint32_t qpn = 2 + ((getpid() * 16 + made_so_far++) % 0xfffff0);
	struct qp *qp = NEW(struct qp, .init = *init, .wire = wire_connect("qp", "-", qpn),
		.ring = calloc(init->cap.max_recv_wr, sizeof(struct posted)),
		.verbs = { .context = pd->context, .pd = pd, .qp_context = init->qp_context, .qp_num = qpn,
			   .send_cq = init->send_cq, .recv_cq = init->recv_cq, .qp_type = IBV_QPT_UD });
	pthread_create(&qp->receiver, NULL, receive, qp);
	return &qp->verbs;
}

int ibv_destroy_qp(struct ibv_qp *verbs)
{
	firmware(verbs->context->device->name);
	struct qp *qp = (struct qp *)verbs;
	shutdown(qp->wire, SHUT_RDWR);
	pthread_join(qp->receiver, NULL);
	close(qp->wire);
	free(qp->ring);
	free(qp);
	return 0;
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask)
{
	firmware(verbs->context->device->name);
	struct qp *qp = (struct qp *)verbs;
	if (mask & IBV_QP_STATE)
		verbs->state = qp->attr.qp_state = attr->qp_state;
	if (mask & IBV_QP_QKEY)
		qp->attr.qkey = attr->qkey;
	if (mask & IBV_QP_PKEY_INDEX)
		qp->attr.pkey_index = attr->pkey_index;
	if (mask & IBV_QP_PORT) {
		char *node = sysfs_line(PORT "/lab_node", verbs->context->device->name, attr->port_num);
		if (!node)
			return errno = EINVAL;
		qp->attr.port_num = attr->port_num;
		wire_hello(qp->wire, "qp", node, verbs->qp_num);
	}
	return 0;
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	*attr = ((struct qp *)verbs)->attr;
	*init = ((struct qp *)verbs)->init;
	return 0;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	firmware(qp->context->device->name);
	return send_frame(((struct qp *)qp)->wire, ATTACH, gid, sizeof *gid);
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	firmware(qp->context->device->name);
	return send_frame(((struct qp *)qp)->wire, DETACH, gid, sizeof *gid);
}
