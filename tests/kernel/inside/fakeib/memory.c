// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * Memory regions, through which RDMA reads and writes reach another program's memory, or the kernel's.
 * An access must lie inside its region. Access rights and invalidation are not enforced.
 */
#include <rdma/ib_umem.h>
#include "fakeib.h"

/* A key's low byte belongs to the region's user, and the rest is its number. Number 0 is the kernel's memory. */
#define KEY_SHIFT 8
#define REGION_NUMBERS XA_LIMIT(1, U32_MAX >> KEY_SHIFT)

struct mr {
	struct ib_mr ib;
	struct ib_umem *umem;
	u32 number, page_count, max_pages;
	void *pages[];
};

static DEFINE_XARRAY_ALLOC1(regions);

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 max_pages)
{
	struct mr *mr = kvzalloc(struct_size(mr, pages, max_pages), GFP_KERNEL);

	if (!mr || xa_alloc(&regions, &mr->number, mr, REGION_NUMBERS, GFP_KERNEL)) {
		kvfree(mr);
		return ERR_PTR(-ENOMEM);
	}
	mr->max_pages = max_pages;
	mr->ib.lkey = mr->ib.rkey = mr->number << KEY_SHIFT;
	return &mr->ib;
}

static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
	return kvzalloc(sizeof(struct mr), GFP_KERNEL) ?: ERR_PTR(-ENOMEM);
}

/* An adapter with no DMA device is given kernel addresses as its DMA addresses. */
static int add_page(struct ib_mr *ib, u64 address)
{
	struct mr *mr = to(mr, ib);

	if (mr->page_count == mr->max_pages)
		return -ENOMEM;
	mr->pages[mr->page_count++] = (void *)address;
	return 0;
}

static int map_mr_sg(struct ib_mr *ib, struct scatterlist *list, int count, unsigned int *offset)
{
	to(mr, ib)->page_count = 0;
	return ib_sg_to_pages(ib, list, count, offset, add_page);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 len, u64 iova, int access,
				 struct ib_udata *u)
{
	struct ib_umem *umem = ib_umem_get(pd->device, start, len, access);
	struct sg_page_iter each;
	struct ib_mr *ib;

	if (IS_ERR(umem))
		return ERR_CAST(umem);
	ib = alloc_mr(pd, IB_MR_TYPE_USER, ib_umem_num_pages(umem));
	if (IS_ERR(ib)) {
		ib_umem_release(umem);
		return ib;
	}
	to(mr, ib)->umem = umem;
	ib->iova = iova;
	ib->length = len;
	for_each_sgtable_page(&umem->sgt_append.sgt, &each, 0)
		add_page(ib, (u64)page_address(sg_page_iter_page(&each)));
	return ib;
}

static int dereg_mr(struct ib_mr *ib, struct ib_udata *u)
{
	struct mr *mr = to(mr, ib);
	unsigned long f;

	spin_lock_irqsave(&fabric_lock, f);
	xa_erase(&regions, mr->number);
	spin_unlock_irqrestore(&fabric_lock, f);
	ib_umem_release(mr->umem);
	kvfree(mr);
	return 0;
}

/* Where the kernel has the byte at this address of the key's region, or NULL if the region has no such byte. */
static void *locate(u32 key, u64 address)
{
	const struct mr *mr;

	if (!(key >> KEY_SHIFT))
		return virt_addr_valid(address) ? (void *)address : NULL;
	mr = xa_load(&regions, key >> KEY_SHIFT);
	if (!mr || address < mr->ib.iova || address - mr->ib.iova >= mr->ib.length)
		return NULL;
	return mr->pages[PFN_DOWN(address) - PFN_DOWN(mr->ib.iova)] + offset_in_page(address);
}

/* The caller holds fabric_lock, so that the region stays. */
int copy_region(u32 key, u64 address, void *bytes, u32 len, enum copy_direction direction)
{
	while (len) {
		u32 step = min_t(u32, len, PAGE_SIZE - offset_in_page(address));
		void *place = locate(key, address);

		if (!place || !locate(key, address + step - 1))
			return -EFAULT;
		if (direction == TO_REGION)
			memcpy(place, bytes, step);
		else
			memcpy(bytes, place, step);
		address += step;
		bytes += step;
		len -= step;
	}
	return 0;
}

const struct ib_device_ops memory_ops = {
	OP(alloc_mr), OP(get_dma_mr), OP(map_mr_sg), OP(reg_user_mr), OP(dereg_mr),
};
