/* The objects of a source: those of its scheme, and any layer that an option puts on them. */
#include <stdio.h>
#include <stdlib.h>

#include "control/internal.h"

static int plan_layer(struct control_call *call, const struct control_source *source)
{
	const char *flag = call->flag;
	/* A flag gives its objects their UUID, and the two bdevs cannot share one. */
	CONTROL_AUTO_PUT json_object *own_flag =
		flag ? control_new_text("the layer of %s", flag) : NULL;

	call->flag = json_object_get_string(own_flag);

	int rc = source->layer->plan(call, source);
	struct control_object *layer = control_object_find(call, "bdev", source->name);

	call->flag = flag;
	if (rc == 0 && layer)
		control_set_bool(layer->spec.facts, CONTROL_FACT_OWNS_BASE, true);
	return rc;
}

int control_source_plan(struct control_call *call, const struct control_source *source)
{
	return source->scheme->plan(call, source) ?: source->layer ? plan_layer(call, source) : 0;
}

bool control_source_is_whole(const struct control_object *object)
{
	return !object->kind->need || control_get_bool(object->spec.facts, CONTROL_FACT_OWNS_BASE);
}

int control_source_remove(struct control_call *call, struct control_object *object)
{
	char bdev[CONTROL_NAME_MAX + 1];
	struct control_object *base = control_get_bool(object->spec.facts, CONTROL_FACT_OWNS_BASE)
					      ? control_need_find(object, bdev)
					      : NULL;
	int rc = (object->kind->remove ?: control_object_remove)(call, object);

	return rc == 0 && base && !control_user_find(bdev, ~0U, NULL)
		       ? control_source_remove(call, base)
		       : rc;
}

struct control_object *control_envelope_open(struct control_object *object,
					     char bdev[CONTROL_NAME_MAX + 1])
{
	for (unsigned depth = 0; object && object->kind->is_envelope; depth++)
		object = depth < CONTROL_LAYERS_MAX ? control_need_find(object, bdev) : NULL;
	return object;
}

static int plan_alone(struct control_call *call)
{
	CONTROL_AUTO_SOURCE struct control_source source = { 0 };

	return control_source_parse(&source, control_get_string(call->params, "name"),
				    control_get_string(call->params, "source"))
		       ?: control_source_plan(call, &source);
}

int control_source_create(const char *name, const char *text)
{
	CONTROL_AUTO_PUT json_object *params = control_new_object();

	control_set_string(params, "name", name);
	control_set_string(params, "source", text);
	return control_json_check_memory()
		       ?: control_transact(&(struct control_call){ .params = params }, plan_alone,
					   NULL);
}
