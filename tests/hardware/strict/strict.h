/* The strict layer: a library that is preloaded over libibverbs and Soft-RoCE, plays the devices of a
 * profile, and aborts a program that breaks the contract of verbs. docs/testing.md describes it.
 *
 * Every device of a host is the host's one Soft-RoCE device under another name. Its objects are the real
 * ones, so a call that is not defined here goes straight through. */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_get_device_list
#undef ibv_query_port
#undef ibv_reg_mr

#define EXPORT __attribute__((visibility("default")))

/* The function of libibverbs that the one of this name hides. */
#define REAL(name) ((__typeof__(&name))dlvsym(RTLD_NEXT, #name, "IBVERBS_1.1"))

enum { MAX_HOSTS = 8, MAX_DEVICES = 15, MAX_PKEYS = 4 };

/* A device with one port. Each field is a key of a profile. */
struct device {
    char name[32], driver[32];
    int transport;      /* an enum ibv_transport_type */
    int ethernet, down, absent, gbps, zone;
    int network;        /* the second byte of its IPv4 address */
    int rail;           /* ports on different rails do not reach each other */
    int max_qp;         /* shared by the processes of a host */
    int max_srq, max_inline;
    int mlx5_queues;    /* queues have mlx5's sizes, and count as locked memory */
    int needs_sge;      /* a request without a scatter entry is refused */
    int old_library;    /* relaxed ordering is refused, and ibv_fork_init has its old effects */
    int switch_mtu;     /* larger packets are lost, whatever the port says */
    int lossless_class; /* a burst in any other traffic class is lost; -1 for none */
    int timeouts;       /* how often each queue pair's connect times out first */
    int late_writes;
    int pkeys[MAX_PKEYS];
};

/* An open device. */
struct adapter {
    struct ibv_context *context;
    struct device device;
    int host, index;
    struct ibv_context_ops real;
    int (*real_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);
    /* For the memory that the layer itself registers. */
    struct ibv_pd *pd;
    struct adapter *next;
};

/* What the fabric does to the packets between two ports. */
struct route {
    int host, index; /* of the remote port */
    bool is_cut, is_lossy;
    unsigned mtu;
};

/* A queue pair number that nobody has. */
enum { NOBODY = 0xfffff0 };

/* profile.c */
void load_profile(int own_host);
const struct device *device_at(int host, int index);
const char *own_folder(void);
void journal(const char *format, ...) __attribute__((format(printf, 1, 2)));
void violation(const char *format, ...) __attribute__((format(printf, 1, 2), noreturn));

/* devices.c */
extern __thread bool in_real_call;
struct adapter *adapter_of(const struct ibv_context *context);
int find_route(const struct adapter *from, struct ibv_ah_attr *attr, struct route *route);
bool shares_partition(const struct adapter *from, int pkey_index, const struct route *route);

/* memory.c */
struct region;
struct region *hold_region(const struct ibv_sge *entry, bool checks_pages);
void release_region(struct region *region);
struct ibv_mr *register_own(struct ibv_pd *pd, size_t bytes);
void free_own(struct ibv_mr *mr);

/* requests.c */
struct queue_pair;
struct queue_pair *new_queue_pair(struct adapter *adapter, const struct ibv_qp_cap *cap);
void set_route(struct queue_pair *pair, const struct route *route, unsigned path_mtu);
void set_pkey_index(struct queue_pair *pair, int index);
int pkey_index_of(const struct queue_pair *pair);
void end_queue_pair(struct queue_pair *pair);
void take_over_posting(struct ibv_context_ops *ops);
/* The further entries that the real send queue needs. */
enum { MAX_LATE_WRITES = 32 };

/* queues.c */
struct route route_of(const struct ibv_ah *ah);
