/* Memory regions: their keys, their ranges, and the pages that they have pinned. */
#include "strict.h"

#include <fcntl.h>
#include <pthread.h>

enum { PAGE = 4096 };

struct region {
    struct ibv_mr *mr;
    /* The requests that use it and have not completed. */
    _Atomic int users;
    uint64_t *frames;
    struct region *next;
};

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static struct region *regions;
static bool has_fork_init;

/* Reads the numbers of the physical pages behind `count` pages. */
static void read_frames(uintptr_t address, size_t count, uint64_t *frames)
{
    static _Atomic int pagemap;
    if (!pagemap)
        pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (pread(pagemap, frames, 8 * count, address / PAGE * 8) != (ssize_t)(8 * count))
        violation("cannot read /proc/self/pagemap");
    for (size_t n = 0; n < count; n++)
        frames[n] &= (1ull << 55) - 1;
}

EXPORT int ibv_fork_init(void)
{
    journal("fork_init");
    has_fork_init = true;
    return 0;
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access)
{
    bool is_relaxed = access & IBV_ACCESS_RELAXED_ORDERING;
    if (is_relaxed && adapter_of(pd->context)->device.old_library)
        return errno = EINVAL, NULL;
    struct ibv_mr *mr = REAL(ibv_reg_mr)(pd, start, len, access);
    if (!mr)
        return NULL;
    journal("register bytes=%zu relaxed=%d writable=%d", len, is_relaxed, !!(access & IBV_ACCESS_REMOTE_WRITE));
    size_t pages = ((uintptr_t)start % PAGE + len + PAGE - 1) / PAGE;
    struct region *region = malloc(sizeof *region);
    *region = (struct region){.mr = mr, .frames = malloc(8 * pages)};
    read_frames((uintptr_t)start, pages, region->frames);
    pthread_rwlock_wrlock(&lock);
    region->next = regions;
    regions = region;
    pthread_rwlock_unlock(&lock);
    return mr;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
    pthread_rwlock_wrlock(&lock);
    struct region **link = &regions;
    while ((*link)->mr != mr)
        link = &(*link)->next;
    struct region *region = *link;
    *link = region->next;
    pthread_rwlock_unlock(&lock);
    if (region->users)
        violation("memory is deregistered while a request uses it");
    size_t into_page = (uintptr_t)mr->addr % PAGE;
    if (has_fork_init && adapter_of(mr->context)->device.old_library)
        madvise((char *)mr->addr - into_page, mr->length + into_page, MADV_DOFORK);
    free(region->frames);
    free(region);
    return REAL(ibv_dereg_mr)(mr);
}

/* Checks a scatter entry against its key, and counts a user of its region. */
struct region *hold_region(const struct ibv_sge *entry, bool checks_pages)
{
    pthread_rwlock_rdlock(&lock);
    struct region *region = regions;
    while (region && region->mr->lkey != entry->lkey)
        region = region->next;
    if (!region)
        violation("a request has the key %#x, which is not registered", entry->lkey);
    region->users++;
    pthread_rwlock_unlock(&lock);

    uintptr_t start = (uintptr_t)region->mr->addr;
    if (entry->addr < start || entry->addr + entry->length > start + region->mr->length)
        violation("a request names bytes outside its memory region");
    if (checks_pages) {
        uint64_t frame;
        (void)*(volatile char *)entry->addr;
        read_frames(entry->addr, 1, &frame);
        if (frame != region->frames[entry->addr / PAGE - start / PAGE])
            violation("a request names another page than the one that was registered");
    }
    return region;
}

void release_region(struct region *region)
{
    if (region)
        region->users--;
}

/* Maps and registers memory for the layer itself. It counts against the locked-memory limit. */
struct ibv_mr *register_own(struct ibv_pd *pd, size_t bytes)
{
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr = REAL(ibv_reg_mr)(pd, start, bytes, IBV_ACCESS_LOCAL_WRITE);
    if (!mr) {
        munmap(start, bytes);
        errno = ENOMEM;
    }
    return mr;
}

void free_own(struct ibv_mr *mr)
{
    if (!mr)
        return;
    struct ibv_mr was = *mr;
    REAL(ibv_dereg_mr)(mr);
    munmap(was.addr, was.length);
}
