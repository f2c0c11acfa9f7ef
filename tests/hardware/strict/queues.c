/* Making and connecting queues, within a device's limits. The sizes are those of rdma-core's mlx5. */
#include "strict.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>

/* What the layer keeps for a queue or an address handle. */
struct extra {
    const void *object;
    /* Stands for the memory that the driver pins. */
    struct ibv_mr *pinned;
    struct route route;
    int timeouts;
    struct extra *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct extra *extras;

static void keep(const void *object, struct extra extra)
{
    if (!object) {
        int cause = errno;
        free_own(extra.pinned);
        errno = cause;
        return;
    }
    pthread_mutex_lock(&lock);
    extra.object = object;
    extra.next = extras;
    *(extras = malloc(sizeof extra)) = extra;
    pthread_mutex_unlock(&lock);
}

static struct extra *find(const void *object, bool removes)
{
    pthread_mutex_lock(&lock);
    struct extra **link = &extras;
    while (*link && (*link)->object != object)
        link = &(*link)->next;
    struct extra *extra = *link;
    if (!extra)
        violation("an object is used after it was destroyed");
    if (removes)
        *link = extra->next;
    pthread_mutex_unlock(&lock);
    return extra;
}

static void forget(const void *object)
{
    struct extra *extra = find(object, true);
    free_own(extra->pinned);
    free(extra);
}

static size_t power_of_two(size_t least)
{
    size_t power = 1;
    while (power < least)
        power *= 2;
    return power;
}

static size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

/* Pins the memory of a queue, if the device does. Returns false if the limit forbids it. */
static bool pin(struct ibv_context *context, size_t bytes, struct extra *extra)
{
    const struct adapter *adapter = adapter_of(context);
    return !adapter->device.mlx5_queues || (extra->pinned = register_own(adapter->pd, bytes));
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *own,
                                    struct ibv_comp_channel *channel, int vector)
{
    struct extra extra = {0};
    if (vector < 0 || vector >= context->num_comp_vectors)
        return errno = EINVAL, NULL;
    if (!pin(context, 64 * power_of_two(entries + 1), &extra))
        return NULL;
    journal("cq vector=%d", vector);
    struct ibv_cq *cq = REAL(ibv_create_cq)(context, entries, own, channel, 0);
    keep(cq, extra);
    return cq;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
    forget(cq);
    return REAL(ibv_destroy_cq)(cq);
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    struct extra extra = {0};
    if (!adapter_of(pd->context)->device.max_srq)
        return errno = EOPNOTSUPP, NULL;
    if (!pin(pd->context, 32 * power_of_two(2 * init->attr.max_wr + 1), &extra))
        return NULL;
    struct ibv_srq *srq = REAL(ibv_create_srq)(pd, init);
    keep(srq, extra);
    return srq;
}

EXPORT int ibv_destroy_srq(struct ibv_srq *srq)
{
    forget(srq);
    return REAL(ibv_destroy_srq)(srq);
}

/* Adds to the number of queue pairs that the host's processes have on a device, and returns it. */
static int count_queue_pairs(const struct device *device, int change)
{
    char path[64];
    snprintf(path, sizeof path, "/dev/shm/strict-%s-%d", device->name, device->max_qp);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (ftruncate(file, sizeof(int)))
        violation("cannot write %s", path);
    atomic_int *count = mmap(NULL, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int sum = *count += change;
    munmap(count, sizeof *count);
    close(file);
    return sum;
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    struct adapter *adapter = adapter_of(pd->context);
    const struct device *device = &adapter->device;
    struct ibv_qp_cap *cap = &init->cap;
    bool is_reliable = init->qp_type == IBV_QPT_RC;
    if (is_reliable && device->transport == IBV_TRANSPORT_UNSPECIFIED)
        return errno = EOPNOTSUPP, NULL;
    if (cap->max_inline_data > (unsigned)device->max_inline)
        return errno = EINVAL, NULL;

    size_t header = is_reliable ? 192 : 64, scattered = 16 * cap->max_send_sge;
    size_t inlined = cap->max_inline_data ? round_up(4 + cap->max_inline_data, 16) : 0;
    size_t entry = round_up(header + (inlined > scattered ? inlined : scattered), 64);
    size_t receives = init->srq ? 0 : 16 * power_of_two(cap->max_recv_wr);
    struct extra extra = {.timeouts = device->timeouts};
    if (!pin(pd->context, power_of_two(entry * cap->max_send_wr) + receives, &extra))
        return NULL;
    if (device->mlx5_queues)
        cap->max_inline_data = entry - header - 4;

    struct ibv_qp_init_attr real = *init;
    real.cap.max_send_wr = 2 * cap->max_send_wr + MAX_LATE_WRITES;
    real.qp_context = new_queue_pair(adapter, cap);
    bool fits = count_queue_pairs(device, 1) <= device->max_qp;
    struct ibv_qp *qp = fits ? REAL(ibv_create_qp)(pd, &real) : NULL;
    if (!qp) {
        count_queue_pairs(device, -1);
        errno = ENOMEM;
    }
    keep(qp, extra);
    return qp;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct queue_pair *pair = qp->qp_context;
    count_queue_pairs(&adapter_of(qp->context)->device, -1);
    forget(qp);
    int status = REAL(ibv_destroy_qp)(qp);
    end_queue_pair(pair);
    return status;
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
    const struct adapter *adapter = adapter_of(qp->context);
    struct ibv_qp_attr attr = *wanted;
    if (mask & IBV_QP_PKEY_INDEX) {
        if (attr.pkey_index >= (adapter->device.ethernet ? 1 : MAX_PKEYS))
            return EINVAL;
        set_pkey_index(qp->qp_context, attr.pkey_index);
        attr.pkey_index = 0;
    }
    if (mask & IBV_QP_AV) {
        struct route route;
        int status = find_route(adapter, &attr.ah_attr, &route);
        if (status || find(qp, false)->timeouts-- > 0)
            return status ?: ETIMEDOUT;
        const struct ibv_ah_attr *path = &wanted->ah_attr;
        int pkey_index = pkey_index_of(qp->qp_context), mtu = 128 << attr.path_mtu;
        journal("connect device=%s host=%d grh=%d class=%d level=%d pkey_index=%d mtu=%d",
                adapter->device.name, route.host, path->is_global, path->grh.traffic_class, path->sl,
                pkey_index, mtu);
        set_route(qp->qp_context, &route, mtu);
        if (route.is_cut || !shares_partition(adapter, pkey_index, &route))
            attr.dest_qp_num = NOBODY;
    }
    if (mask & IBV_QP_TIMEOUT)
        journal("ready timeout=%d", attr.timeout);
    in_real_call = true;
    int status = REAL(ibv_modify_qp)(qp, &attr, mask);
    in_real_call = false;
    return status;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *wanted)
{
    struct ibv_ah_attr attr = *wanted;
    struct extra extra = {0};
    if ((errno = find_route(adapter_of(pd->context), &attr, &extra.route)))
        return NULL;
    in_real_call = true;
    struct ibv_ah *ah = REAL(ibv_create_ah)(pd, &attr);
    in_real_call = false;
    keep(ah, extra);
    return ah;
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ah)
{
    forget(ah);
    return REAL(ibv_destroy_ah)(ah);
}

struct route route_of(const struct ibv_ah *ah)
{
    return find(ah, false)->route;
}
