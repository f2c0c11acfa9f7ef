/* Posting and polling, with the freedoms that ibv_post_send(3) leaves to a device:
 *
 * - A request keeps its slot and its memory until its completion, or a later one, has been polled.
 * - Its data may be read at any time until then, and its destination holds rubbish.
 * - A write may complete before it is in memory. It lands only before a later read or send. */
#include "strict.h"

#include <pthread.h>

enum {
    POISON = 0xdb,
    POISONED_BYTES = 256,
    /* The bytes in flight from which a lossy class loses a packet for good. */
    BURST_BYTES = 64 << 10,
    LATE_BYTES = 128 << 10,
};

/* Marks the ids of sends, which are addresses of slots. */
#define SEND_BIT (1ull << 62)

/* An entry of a send queue. */
struct slot {
    struct queue_pair *pair;
    uint64_t number, id, checksum;
    struct ibv_sge memory;
    struct region *region;
    bool is_read;
};

struct queue_pair {
    pthread_mutex_t lock;
    struct adapter *adapter;
    struct ibv_qp_cap cap;
    struct route route;
    unsigned path_mtu;
    int pkey_index;
    bool is_lost;
    uint64_t posted, retired, bytes;
    struct slot *slots;
    /* The writes that have not landed, and copies of their data. The copies are in use until
     * `retired` reaches `copies_until`. */
    struct { struct ibv_send_wr request; struct ibv_sge entry; } late[MAX_LATE_WRITES];
    int late_count;
    struct ibv_mr *copies;
    uint64_t copied_bytes, copies_until;
};

struct queue_pair *new_queue_pair(struct adapter *adapter, const struct ibv_qp_cap *cap)
{
    struct queue_pair *pair = calloc(1, sizeof *pair);
    pthread_mutex_init(&pair->lock, NULL);
    pair->adapter = adapter;
    pair->cap = *cap;
    pair->slots = calloc(cap->max_send_wr, sizeof *pair->slots);
    return pair;
}

void set_route(struct queue_pair *pair, const struct route *route, unsigned path_mtu)
{
    pair->route = *route;
    pair->path_mtu = path_mtu;
}

void set_pkey_index(struct queue_pair *pair, int index)
{
    pair->pkey_index = index;
}

int pkey_index_of(const struct queue_pair *pair)
{
    return pair->pkey_index;
}

/* A checksum of all of a message, and of samples of more. */
static uint64_t checksum(const struct ibv_sge *memory)
{
    uint64_t sum = 0, word;
    for (size_t at = 0; at + 8 <= memory->length; at += memory->length > 16384 ? 1024 : 8) {
        memcpy(&word, (char *)memory->addr + at, 8);
        sum = sum * 31 + word;
    }
    return sum;
}

static void poison(const struct ibv_sge *memory)
{
    size_t len = memory->length < POISONED_BYTES ? memory->length : POISONED_BYTES;
    memset((char *)memory->addr, POISON, len);
    memset((char *)memory->addr + memory->length - len, POISON, len);
}

/* Frees the slots before the one with this number. */
static void retire(struct queue_pair *pair, uint64_t end, bool checks_data)
{
    for (; pair->retired < end; pair->retired++) {
        struct slot *slot = &pair->slots[pair->retired % pair->cap.max_send_wr];
        if (checks_data && slot->region && !slot->is_read && checksum(&slot->memory) != slot->checksum)
            violation("the data of a request changed before its completion");
        release_region(slot->region);
        pair->bytes -= slot->memory.length;
    }
}

/* The state stays, since a completion queue may still hold entries that point to it. */
void end_queue_pair(struct queue_pair *pair)
{
    pthread_mutex_lock(&pair->lock);
    retire(pair, pair->posted, false);
    free_own(pair->copies);
    pthread_mutex_unlock(&pair->lock);
}

/* Checks a request, and gives it a slot. */
static struct slot *take_slot(struct queue_pair *pair, const struct ibv_send_wr *request)
{
    if (pair->posted - pair->retired == pair->cap.max_send_wr)
        violation("a send queue of %u entries is overrun", pair->cap.max_send_wr);
    struct slot *slot = &pair->slots[pair->posted % pair->cap.max_send_wr];
    *slot = (struct slot){.pair = pair, .number = pair->posted++, .id = request->wr_id};
    size_t len = 0;
    for (int n = 0; n < request->num_sge; n++) {
        if (!request->sg_list[n].length)
            violation("a scatter entry of no bytes means 2 GiB");
        len += request->sg_list[n].length;
    }
    if (request->send_flags & IBV_SEND_INLINE) {
        if (len > pair->cap.max_inline_data)
            violation("%zu bytes do not fit inline", len);
    } else if (request->num_sge > 1) {
        violation("the layer follows only one scatter entry");
    } else if (request->num_sge) {
        slot->memory = request->sg_list[0];
        slot->is_read = request->opcode == IBV_WR_RDMA_READ;
        slot->region = hold_region(&slot->memory, request->opcode != IBV_WR_SEND);
        if (slot->is_read)
            poison(&slot->memory);
        else
            slot->checksum = checksum(&slot->memory);
        pair->bytes += len;
    }
    return slot;
}

/* Keeps a copy of a write for later, and leaves an empty one for the peer to acknowledge. Returns false
 * if there is no room. */
static bool delay(struct ibv_qp *qp, struct queue_pair *pair, struct ibv_send_wr *write)
{
    if (!pair->late_count && pair->retired >= pair->copies_until)
        pair->copied_bytes = 0;
    struct ibv_sge memory = write->sg_list[0];
    if (pair->late_count == MAX_LATE_WRITES || pair->copied_bytes + memory.length > LATE_BYTES)
        return false;
    if (!pair->copies && !(pair->copies = register_own(qp->pd, LATE_BYTES)))
        return false;
    char *copy = memcpy((char *)pair->copies->addr + pair->copied_bytes, (char *)memory.addr, memory.length);
    pair->copied_bytes += memory.length;
    __auto_type late = &pair->late[pair->late_count++];
    late->entry = (struct ibv_sge){(uintptr_t)copy, memory.length, pair->copies->lkey};
    late->request = (struct ibv_send_wr){
        .opcode = write->opcode, .wr = write->wr, .sg_list = &late->entry, .num_sge = 1};
    write->num_sge = 0;
    return true;
}

static int post_one(struct ibv_qp *qp, struct queue_pair *pair, struct ibv_send_wr request)
{
    const struct adapter *adapter = pair->adapter;
    if (!request.num_sge && adapter->device.needs_sge)
        return EINVAL;
    struct slot *slot = take_slot(pair, &request);
    struct ibv_sge doomed = {slot->memory.addr, slot->memory.length, 0};
    unsigned packet = doomed.length < pair->path_mtu ? doomed.length : pair->path_mtu;
    struct ibv_send_wr *refused, *first = &request;
    request.wr_id = (uintptr_t)slot | SEND_BIT;
    request.next = NULL;

    if (qp->qp_type == IBV_QPT_UD) {
        struct route route = route_of(request.wr.ud.ah);
        if (route.is_cut || doomed.length > route.mtu || !shares_partition(adapter, pair->pkey_index, &route))
            request.wr.ud.remote_qpn = NOBODY;
    } else if (slot->region && (packet > pair->route.mtu || (pair->route.is_lossy && pair->bytes > BURST_BYTES))) {
        /* Every resend would be lost too. A wrong key ends the queue pair as well, and sooner. */
        pair->is_lost = true;
        request.sg_list = &doomed;
    } else if (!(request.opcode == IBV_WR_RDMA_WRITE && slot->region && adapter->device.late_writes &&
                 delay(qp, pair, &request))) {
        for (; pair->late_count; pair->copies_until = pair->posted) {
            struct ibv_send_wr *late = &pair->late[--pair->late_count].request;
            late->wr_id = request.wr_id;
            late->next = first;
            first = late;
        }
    }
    return adapter->real.post_send(qp, first, &refused);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    struct queue_pair *pair = qp->qp_context;
    int status = 0;
    pthread_mutex_lock(&pair->lock);
    for (; request && !status; request = request->next)
        if ((status = post_one(qp, pair, *request)))
            *refused = request;
    pthread_mutex_unlock(&pair->lock);
    return status;
}

static void check_receives(const struct ibv_recv_wr *request)
{
    for (; request; request = request->next) {
        if (request->wr_id & SEND_BIT)
            violation("the layer cannot tell this receive's id from a send's");
        release_region(hold_region(request->sg_list, false));
        poison(request->sg_list);
    }
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    check_receives(request);
    return adapter_of(qp->context)->real.post_recv(qp, request, refused);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    check_receives(request);
    return adapter_of(srq->context)->real.post_srq_recv(srq, request, refused);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
    int count = adapter_of(cq->context)->real.poll_cq(cq, room, entries);
    for (struct ibv_wc *entry = entries; entry < entries + count; entry++) {
        if (!(entry->wr_id & SEND_BIT))
            continue;
        struct slot *slot = (struct slot *)(entry->wr_id & ~SEND_BIT);
        struct queue_pair *pair = slot->pair;
        pthread_mutex_lock(&pair->lock);
        entry->wr_id = slot->id;
        if (entry->status != IBV_WC_SUCCESS && pair->is_lost)
            entry->status = IBV_WC_RETRY_EXC_ERR;
        /* The length of a send's completion is undefined. */
        entry->byte_len = 0xdbdbdbdb;
        retire(pair, slot->number + 1, entry->status == IBV_WC_SUCCESS);
        pthread_mutex_unlock(&pair->lock);
    }
    return count;
}

void take_over_posting(struct ibv_context_ops *ops)
{
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->post_srq_recv = post_srq_recv;
    ops->poll_cq = poll_cq;
}
