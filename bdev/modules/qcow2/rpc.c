/* Methods for qcow2 images, and the source qcow2:PATH. */
#include <errno.h>
#include <string.h>

#include "bdev/modules/qcow2/qcow2.h"
#include "bdev/rpc.h"

/* A guest that has had the image must not come back to another: the fact "identity" sees to it. */
static int start_image(const struct control_step *step)
{
	struct bdev_qcow2_options options = {
		.name = step->name,
		.path = control_get_string(step->params, "filename"),
		.follow_backing = control_get_bool(step->params, "backing"),
	};
	const char *known = control_get_string(step->facts, "identity");
	char text[UUID_STR_LEN];
	uuid_t identity;

	bdev_rpc_get_uuid(step->params, options.uuid);

	int rc = bdev_qcow2_create(&options, identity);

	if (rc < 0)
		return rc;
	uuid_unparse_lower(identity, text);
	if (known && strcmp(known, text) != 0) {
		bdev_rpc_stop(step);
		return core_fail(-ESTALE,
				 "%s has changed since it was added; put the original back with "
				 "cp -p, or remove the disk and add it again",
				 options.path);
	}
	control_fact_save("bdev", step->name, "identity", control_new_text("%s", text));
	return 0;
}

static void report(const struct control_object *object, json_object *item)
{
	control_set(
		item, "source",
		control_new_text("qcow2:%s", control_get_string(object->spec.params, "filename")));
}

static int plan_source(struct control_call *call, const struct control_source *source)
{
	control_set_string(source->params, "filename", source->address);
	control_set_bool(source->params, "backing", control_get_bool(source->options, "backing"));
	return control_plan(call, "ferrule_qcow2_create", source->params);
}

#define BACKING_PARAM \
	CONTROL_PARAM("backing", BOOL, OPTIONAL, "also read the backing files that the image names")

/* clang-format off */
static const struct bdev_kind qcow2_kind = {
	.kind = { BDEV_KIND("qcow2"), .can_stand_by = control_always, .start = start_image, .report = report },
};

static const struct control_method methods[] = {
	{
		.name = "ferrule_qcow2_create",
		.help = "Serves a qcow2 image, read-only.",
		.plan = bdev_rpc_create,
		.kind = &qcow2_kind.kind,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CONTROL_PARAM("filename", PATH, REQUIRED, "the image's path"),
			BACKING_PARAM,
			BDEV_UUID_PARAM),
	},
	BDEV_DELETE_METHOD("ferrule_qcow2_delete", qcow2_kind),
	{ 0 },
};

const struct control_module bdev_qcow2_module = {
	.methods = CONTROL_TABLES(methods),
	.schemes = (const struct control_scheme[]){
		{ "qcow2:", "qcow2:PATH", CONTROL_PARAMS(BACKING_PARAM), plan_source, NULL },
		{ 0 },
	},
};
/* clang-format on */
