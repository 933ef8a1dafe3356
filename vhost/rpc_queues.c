/* Methods for the reactors that queues run on. */
#include "vhost/rpc.h"

#define BALANCING "balancing"

void vhost_queues_describe(json_object *queues, const char *name)
{
	struct vhost_queue_info list[VHOST_MAX_QUEUES];
	unsigned count = vhost_controller_list_queues(name, list);

	for (const struct vhost_queue_info *queue = list; queue < list + count; queue++) {
		json_object *item = control_append_object(queues);

		control_set_int(item, "index", queue->index);
		control_set_int(item, "core", queue->cpu);
		control_set_int(item, "in_flight", queue->in_flight);
		control_set_int(item, "moves", queue->moves);
	}
}

static int move_queue(struct control_call *call)
{
	return vhost_controller_move_queue(control_get_string(call->params, "ctrlr"),
					   control_get_int(call->params, "queue", 0),
					   control_get_int(call->params, "core", 0));
}

static int start_balancing(const struct control_step *step)
{
	vhost_set_balancing(control_get_bool(step->params, "enable"));
	return 0;
}

static int stop_balancing(const struct control_step *step)
{
	vhost_set_balancing(true);
	return 0;
}

static const struct control_kind balancing_kind = {
	.noun = "options",
	.subsystem = "vhost_blk",
	.can_stand_by = control_always,
	.start = start_balancing,
	.update = start_balancing,
	.stop = stop_balancing,
};

static int set_balancing(struct control_call *call)
{
	struct control_object *options = control_object_find(call, "options", BALANCING);

	return options ? control_object_edit(call, options, call->params)
		       : control_object_add(call, &balancing_kind, BALANCING, NULL);
}

/* clang-format off */
const struct control_method vhost_queue_methods[] = {
	{
		.name = "vhost_controller_move_queue",
		.help = "Moves a running queue to another reactor. It may be moved again, unless balancing is off.",
		.run = move_queue,
		.phase = CONTROL_PHASE_LAST,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("ctrlr", STRING, REQUIRED, "the controller's name"),
			CONTROL_PARAM("queue", U32, REQUIRED, "the queue's index, from 0"),
			CONTROL_PARAM("core", U32, REQUIRED, "a core in the controller's cpumask")),
	}, {
		.name = "vhost_set_balancing",
		.help = "Sets whether busy queues move by themselves to reactors that have room.",
		.plan = set_balancing,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("enable", BOOL, REQUIRED, "true, as at first; or false to leave each queue where it is")),
	},
	{ 0 },
};
/* clang-format on */
