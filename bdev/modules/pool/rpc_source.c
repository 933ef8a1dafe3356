/* The names of volumes, and the source pool://POOL/VOLUME. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/modules/pool/rpc.h"

int pool_rpc_parse_name(const char *text, struct volume_name *name)
{
	const char *pool = text;

	if (strncasecmp(text, POOL_SCHEME, strlen(POOL_SCHEME)) == 0)
		pool += strlen(POOL_SCHEME);

	size_t length = strcspn(pool, "/");
	const char *volume = pool + length + (pool[length] == '/');

	if (!length || length > POOL_NAME_MAX || !volume[0] ||
	    strlen(volume) > POOL_VOLUME_NAME_MAX)
		return core_fail(-EINVAL, "\"%.320s\" names no volume; write POOL/VOLUME", text);
	snprintf(name->pool, sizeof(name->pool), "%.*s", (int)length, pool);
	snprintf(name->volume, sizeof(name->volume), "%s", volume);
	return 0;
}

static bool find_in(const char *pool, const char *volume, struct volume_name *name)
{
	POOL_AUTO_PUT struct open_pool *open = NULL;
	struct pool_volume_info info;

	if (pool_rpc_get(pool, &open) < 0 || pool_find(open->pool, volume, &info) < 0)
		return false;
	snprintf(name->pool, sizeof(name->pool), "%s", pool);
	memcpy(name->volume, info.name, sizeof(name->volume));
	return true;
}

int pool_rpc_resolve(struct control_call *call, const char *text, struct volume_name *name)
{
	char bdev[BDEV_NAME_MAX + 1];
	const struct control_object *provider = control_provider_find(call, text, bdev);
	struct volume_name given;

	if (pool_rpc_is_volume(provider)) {
		pool_rpc_name_volume(provider, name);
		return 0;
	}
	if (pool_rpc_parse_name(text, &given) == 0) {
		*name = given;
		/* What is being loaded has not started, and so cannot tell. */
		if (find_in(given.pool, given.volume, name) || (call && call->place))
			return 0;
	}
	if (uuid_parse(text, (uuid_t){ 0 }) == 0)
		CONTROL_FOREACH_OBJECT(pool)
			if (strcmp(pool->kind->noun, POOL_NOUN) == 0 &&
			    find_in(pool->name, text, name))
				return 0;
	return core_fail(-ENODEV, "there is no volume %s; `ferrulectl volumes` lists them", text);
}

static int read_size(const struct control_source *source)
{
	const char *text = control_get_string(source->options, "size");
	uint64_t size = 0;
	int rc = text ? control_parse_size(text, &size) : 0;

	if (rc < 0 || !text || (size % BDEV_SECTOR_SIZE && (rc = control_check_unit(text)) < 0))
		return rc;
	control_set_int(source->params, "size", (int64_t)size);
	return size ? 0 : core_fail(-EINVAL, "size=%s is empty; write one such as 20G", text);
}

static int plan_source(struct control_call *call, const struct control_source *source)
{
	static const char *const for_creating[] = { "base", "backing", "reserve" };
	json_object *params = source->params, *options = source->options;
	bool creates = control_get_string(options, "size") || control_get_string(options, "base");
	struct volume_name name;
	int rc = pool_rpc_parse_name(source->address, &name) ?: read_size(source);

	if (rc < 0)
		return rc;
	control_set_string(params, "pool", name.pool);
	control_set_string(params, "volume", name.volume);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(for_creating); i++) {
		json_object *value = json_object_object_get(options, for_creating[i]);

		if (value)
			control_set(params, for_creating[i], json_object_get(value));
	}
	if (!creates &&
	    (control_get_bool(params, "reserve") || control_get_bool(params, "backing") ||
	     control_get_int(params, "block_size", 0)))
		return core_fail(
			-EINVAL,
			"%s/%s: reserve, backing and block-size are for a new volume; leave "
			"them out, or give size or base",
			name.pool, name.volume);
	return control_plan(call, creates ? "ferrule_volume_create" : "ferrule_volume_open",
			    params);
}

/* clang-format off */
const struct control_scheme pool_schemes[] = {
	{ POOL_SCHEME, POOL_SCHEME "POOL/VOLUME[@SNAPSHOT]", CONTROL_PARAMS(
		CONTROL_PARAM("size", STRING, OPTIONAL, "create the volume (default: as large as its base)"),
		CONTROL_PARAM("base", STRING, OPTIONAL, "create it as a clone: of a snapshot, qcow2:PATH, a path or bdev:NAME"),
		CONTROL_PARAM("backing", BOOL, OPTIONAL, "also read the backing files that the base names"),
		CONTROL_PARAM("reserve", BOOL, OPTIONAL, "keep room for all of it"),
		CONTROL_BLOCK_SIZE_OPTION), plan_source, NULL },
	{ 0 },
};
/* clang-format on */
