/*
 * Preloaded into ferrule, for what neither Soft-RoCE nor Linux's target does by itself. A fault is
 * on while a file of its name is in /run/faults; those that happen once remove their file.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#define IS_ON(name) (access("/run/faults/" name, F_OK) == 0)
#define HAPPENS(name) (unlink("/run/faults/" name) == 0)
#define ORIGINAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

enum { WRITE = 1, READ = 2, KEYED = 0x40, KEYED_INVALIDATE = 0x4f };

struct command {
	uint8_t opcode, flags;
	uint16_t id;
	uint32_t nsid;
	uint8_t reserved[16];
	struct descriptor {
		uint64_t address;
		uint32_t length;
		uint8_t rest[3], type;
	} descriptor;
	uint64_t block;
	uint16_t blocks; /* less one */
};

static struct ibv_context_ops real;

/* For a target's sake: a write in a capsule that does not describe its own data. */
static void spoil_write(struct command *command)
{
	if (HAPPENS("long-capsule")) {
		command->descriptor.length *= 2;
		command->blocks = 2 * command->blocks + 1;
	}
	if (HAPPENS("far-offset"))
		command->descriptor.address = -512;
	if (HAPPENS("unknown-descriptor"))
		command->descriptor.type = 0x20;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	return IS_ON("no-receives") ? 0 : real.post_recv(qp, first, refused);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	static __thread struct descriptor previous;
	struct command *renamed = NULL;
	struct ibv_sge *shortened = NULL;

	for (struct ibv_send_wr *work = first; work; work = work->next) {
		if (work->opcode != IBV_WR_SEND)
			continue;

		struct command *command = (struct command *)(uintptr_t)work->sg_list->addr;

		if (command->descriptor.type == KEYED_INVALIDATE && IS_ON("no-invalidation"))
			command->descriptor.type = KEYED;
		if (command->opcode == WRITE && command->nsid == 1)
			spoil_write(command);
		if (command->opcode != READ || command->nsid != 1)
			continue;
		if (HAPPENS("old-window"))
			command->descriptor = previous;
		previous = command->descriptor;
		if (HAPPENS("short-command"))
			(shortened = work->sg_list)->length = 32;
		if (HAPPENS("wrong-id"))
			(renamed = command)->id ^= 0x800;
	}

	int cause = real.post_send(qp, first, refused);

	if (shortened)
		shortened->length = 64;
	if (renamed)
		renamed->id ^= 0x800; /* the send was inline, so only the target sees the other */
	return cause;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions)
{
	static __thread struct ibv_wc withheld;
	int count = real.poll_cq(cq, room - 1, completions), kept = 0;

	for (int i = 0; i < count; i++) {
		struct ibv_wc *completion = &completions[i];

		if (completion->status == IBV_WC_SUCCESS && completion->opcode != IBV_WC_RECV) {
			withheld = *completion; /* the latest stands for those before */
			continue;
		}
		if (completion->wc_flags && HAPPENS("wrong-key"))
			completion->invalidated_rkey += 0x100;
		if (HAPPENS("short-answer"))
			completion->byte_len = 8;
		completions[kept++] = *completion;
	}
	if (withheld.wr_id && !IS_ON("no-acknowledgement")) {
		completions[kept++] = withheld;
		withheld.wr_id = 0;
	}
	return count < 0 ? count : kept;
}

int(ibv_query_device)(struct ibv_context *context, struct ibv_device_attr *attributes)
{
	int cause = ORIGINAL(ibv_query_device)(context, attributes);

	if (IS_ON("no-windows"))
		attributes->device_cap_flags &=
			~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
	if (context->ops.post_send != post_send) {
		real = context->ops;
		context->ops.post_send = post_send;
		context->ops.post_recv = post_recv;
		context->ops.poll_cq = poll_cq;
	}
	return cause;
}
