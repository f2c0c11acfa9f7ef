/* Devices, their ports and addresses, and the fabric between them.
 *
 * A port's LID, and the last byte of its GIDs, is 16 * host + index + 1. */
#include "strict.h"

#include <pthread.h>

/* The lab gives host K's device the address 10.77.0.(K+1), at this index of its GID table. */
enum { REAL_GID_INDEX = 1 };

/* An entry of a device list. */
struct listed {
    struct ibv_device public;
    int index;
};

/* Set while the provider runs, which asks for its own GIDs. */
__thread bool in_real_call;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_device *real_device;
static int own_host = -1;
/* Entries are only ever added, at the front, so readers need no lock. */
static struct adapter *_Atomic adapters;

struct adapter *adapter_of(const struct ibv_context *context)
{
    for (struct adapter *adapter = adapters; adapter; adapter = adapter->next)
        if (adapter->context == context)
            return adapter;
    violation("a device was not opened through the layer");
}

/* The `verbs-dlopen` build looks its functions up in the library of this name, and gets this one. */
EXPORT void *dlopen(const char *name, int flags)
{
    Dl_info own;
    if (name && !strcmp(name, "libibverbs.so.1") && dladdr(&own_host, &own))
        name = own.dli_fname;
    return ((__typeof__(&dlopen))dlsym(RTLD_NEXT, "dlopen"))(name, flags);
}

static void find_real_device(void)
{
    struct ibv_device **list = REAL(ibv_get_device_list)(NULL);
    if (!list || !(real_device = list[0]))
        return;
    struct ibv_context *context = REAL(ibv_open_device)(real_device);
    union ibv_gid gid;
    if (!context || REAL(ibv_query_gid)(context, 1, REAL_GID_INDEX, &gid))
        violation("the layer runs only in the RDMA lab");
    own_host = gid.raw[15] - 1;
    REAL(ibv_close_device)(context);
}

EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof *list);
    int found = 0;
    pthread_mutex_lock(&lock);
    if (!real_device)
        find_real_device();
    load_profile(own_host);
    for (int index = 0; index < MAX_DEVICES; index++) {
        const struct device *device = device_at(own_host, index);
        if (!device)
            continue;
        struct listed *entry = calloc(1, sizeof *entry);
        entry->index = index;
        entry->public.transport_type = device->transport;
        strcpy(entry->public.name, device->name);
        sprintf(entry->public.ibdev_path, "%s/%s", own_folder(), device->name);
        list[found++] = &entry->public;
    }
    pthread_mutex_unlock(&lock);
    if (count)
        *count = found;
    return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list)
{
    for (struct ibv_device **entry = list; *entry; entry++)
        free(*entry);
    free(list);
}

static int address_of(const struct adapter *adapter)
{
    return 16 * adapter->host + adapter->index + 1;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t len)
{
    const struct adapter *adapter = adapter_of(context);
    int status = adapter->real_query_port(context, port, attr, len);
    if (in_real_call)
        return status;
    bool ethernet = adapter->device.ethernet;
    attr->state = adapter->device.down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    attr->link_layer = ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
    attr->flags = ethernet ? IBV_QPF_GRH_REQUIRED : 0;
    attr->lid = ethernet ? 0 : address_of(adapter);
    attr->gid_tbl_len = 8;
    attr->pkey_tbl_len = ethernet ? 1 : MAX_PKEYS;
    return status;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct adapter *adapter = calloc(1, sizeof *adapter);
    struct ibv_context *context = adapter->context = REAL(ibv_open_device)(real_device);
    adapter->host = own_host;
    adapter->index = ((struct listed *)device)->index;
    adapter->device = *device_at(own_host, adapter->index);
    adapter->pd = ibv_alloc_pd(context);
    adapter->real = context->ops;
    take_over_posting(&context->ops);
    adapter->real_query_port = verbs_get_ctx(context)->query_port;
    verbs_get_ctx(context)->query_port = query_port;
    context->num_comp_vectors = 63;
    pthread_mutex_lock(&lock);
    adapter->next = adapters;
    adapters = adapter;
    pthread_mutex_unlock(&lock);
    return context;
}

EXPORT int ibv_close_device(struct ibv_context *context)
{
    if (ibv_dealloc_pd(adapter_of(context)->pd))
        violation("a device is closed before its queues are destroyed");
    return REAL(ibv_close_device)(context);
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    const struct device *device = &adapter_of(context)->device;
    int status = REAL(ibv_query_device)(context, attr);
    attr->max_qp = device->max_qp;
    attr->max_srq = device->max_srq;
    attr->max_srq_wr = device->max_srq ? attr->max_srq_wr : 0;
    return status;
}

EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    struct ibv_port_attr whole = {0};
    int status = query_port(context, port, &whole, sizeof whole);
    memcpy(attr, &whole, offsetof(struct ibv_port_attr, port_cap_flags2));
    return status;
}

/* InfiniBand has one GID. Ethernet has a link-local and an IPv4 one, each for RoCE v1 and v2. */
EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    if (in_real_call)
        return REAL(ibv_query_gid)(context, port, index, gid);
    const struct adapter *adapter = adapter_of(context);
    int address = address_of(adapter), network = adapter->device.network;
    if (index >= (adapter->device.ethernet ? 4 : 1))
        *gid = (union ibv_gid){.raw = {0}};
    else if (index < 2)
        *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = address}};
    else
        *gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 10, network, 0, address}};
    return 0;
}

EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    if (port != 1 || index >= MAX_PKEYS)
        return -1;
    *pkey = htobe16(adapter_of(context)->device.pkeys[index]);
    return 0;
}

/* Finds the route that `attr` names, and rewrites `attr` for Soft-RoCE. Returns an errno value. */
int find_route(const struct adapter *from, struct ibv_ah_attr *attr, struct route *route)
{
    const struct device *own = &from->device;
    if (own->ethernet && !attr->is_global)
        return EINVAL;
    int address = (own->ethernet ? attr->grh.dgid.raw[15] : attr->dlid) - 1;
    int class = attr->is_global ? attr->grh.traffic_class : 0;
    const struct device *remote = device_at(address / 16, address % 16);
    if (!remote)
        violation("an address vector names no port");
    *route = (struct route){
        .host = address / 16,
        .index = address % 16,
        .is_cut = remote->rail != own->rail || remote->ethernet != own->ethernet,
        /* The two lowest bits are ECN's. */
        .is_lossy = own->lossless_class >= 0 && class / 4 != own->lossless_class / 4,
        .mtu = remote->switch_mtu < own->switch_mtu ? remote->switch_mtu : own->switch_mtu,
    };
    *attr = (struct ibv_ah_attr){
        .is_global = 1, .port_num = 1, .grh.sgid_index = REAL_GID_INDEX, .grh.hop_limit = 64,
        .grh.dgid.raw = {[10] = 0xff, 0xff, 10, 77, 0, route->host + 1},
    };
    /* On Ethernet the kernel resolves the address first, and nobody answers. */
    return route->is_cut && own->ethernet ? ETIMEDOUT : 0;
}

/* Whether the remote port takes packets with the P_Key at this index: one of the two must be a full member. */
bool shares_partition(const struct adapter *from, int pkey_index, const struct route *route)
{
    int own = from->device.pkeys[pkey_index];
    const int *theirs = device_at(route->host, route->index)->pkeys;
    for (int n = 0; n < MAX_PKEYS; n++)
        if ((own & 0x7fff) && (own & 0x7fff) == (theirs[n] & 0x7fff) && (own | theirs[n]) & 0x8000)
            return true;
    return false;
}
