/* Writes to itself over one InfiniBand port, and breaks the rule that its argument names. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/mman.h>

enum { PAGE = 4096, DEPTH = 4 };

static struct ibv_qp *qp;
static struct ibv_mr *mr;
static const char *breach;

static int is(const char *name)
{
    return !strcmp(breach, name);
}

static void connect_to_itself(void)
{
    struct ibv_port_attr port;
    ibv_query_port(qp->context, 1, &port);
    struct ibv_qp_attr attr = {
        .port_num = 1, .pkey_index = 1, .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .ah_attr = {.dlid = port.lid, .port_num = 1},
        .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .timeout = 18, .retry_cnt = 6,
    };
    int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
    };
    for (int step = 0; step < 3; step++) {
        attr.qp_state = IBV_QPS_INIT + step;
        ibv_modify_qp(qp, &attr, masks[step] | IBV_QP_STATE);
    }
}

/* Copies between the eight bytes at `local` and the start of the second page. */
static void post(enum ibv_wr_opcode opcode, char *local)
{
    struct ibv_sge entry = {(uintptr_t)local, is("range") ? 3 * PAGE : 8, mr->lkey + is("key")};
    struct ibv_send_wr *refused, request = {
        .opcode = opcode, .send_flags = IBV_SEND_SIGNALED, .sg_list = &entry, .num_sge = 1,
        .wr.rdma = {(uintptr_t)mr->addr + PAGE, mr->rkey},
    };
    ibv_post_send(qp, &request, &refused);
}

static void complete(void)
{
    struct ibv_wc completion;
    while (!ibv_poll_cq(qp->send_cq, 1, &completion)) {}
}

int main(int count, char **arguments)
{
    breach = arguments[count - 1];
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[1]));
    struct ibv_cq *cq = ibv_create_cq(pd->context, 2 * DEPTH, NULL, NULL, 0);
    qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {.max_send_wr = DEPTH, .max_send_sge = 1}});
    connect_to_itself();
    char *memory = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mr = ibv_reg_mr(pd, memory, 2 * PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);

    if (is("page"))
        madvise(memory, PAGE, MADV_DONTNEED);
    memory[0] = 1;
    for (int n = is("overrun") ? DEPTH + 1 : 1; n; n--)
        post(IBV_WR_RDMA_WRITE, memory);
    memory[0] += is("early-reuse");
    if (is("early-deregistration"))
        ibv_dereg_mr(mr);
    complete();
    if (!is("no-flush")) {
        post(IBV_WR_RDMA_READ, memory + 8);
        complete();
    }
    puts(memory[PAGE] ? "the write has landed" : "the write has not landed");
}
