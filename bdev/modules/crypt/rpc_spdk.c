/*
 * SPDK's methods for encryption. Their keys come inline, so they are no objects and are never
 * saved: after a restart, a bdev waits until its key is given again.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/crypt/rpc.h"
#include "bdev/modules/crypt/secret.h"

#define HEX_DIGITS "0123456789abcdefABCDEF"
#define CIPHER "AES_XTS"
/* SPDK's software module and its DPDK one both take SIMPLE_LBA, and mean different tweaks by it. */
#define SOFTWARE_TWEAK "SIMPLE_LBA"
#define CRYPTODEV_TWEAK "CRYPTODEV_LBA"

#define INLINE_NAME_SIZE (BDEV_NAME_MAX + 2) /* so that one which is too long stays so */
#define CHECK_SIZE 24

struct named_key {
	struct xts_key key;
	bool is_inline;
	char name[BDEV_NAME_MAX + 1];
	TAILQ_ENTRY(named_key) link;
};

/* Under the control plane's lock. */
static TAILQ_HEAD(, named_key) keys = TAILQ_HEAD_INITIALIZER(keys);
static const struct bdev_kind kind;

/* ---- Keys ---- */

static struct named_key *find_key(const char *name)
{
	struct named_key *key;

	TAILQ_FOREACH(key, &keys, link)
		if (strcmp(key->name, name) == 0)
			break;
	return key;
}

/* The name is not repeated: it may be a key, given in the wrong place. */
static int no_such_key(void)
{
	return core_fail(-ENOKEY, "there is no key of that name; give it with `ferrulectl rpc "
				  "accel_crypto_key_create`");
}

static void forget_key(struct named_key *key)
{
	TAILQ_REMOVE(&keys, key, link);
	xts_key_wipe(&key->key);
	free(key);
}

void crypt_rpc_wipe_keys(void)
{
	CONTROL_LOCK_SCOPE();

	while (!TAILQ_EMPTY(&keys))
		forget_key(TAILQ_FIRST(&keys));
}

int crypt_rpc_visit_keys(int (*visit)(void *arg, const char *name, const struct xts_key *key,
				      bool is_inline),
			 void *arg)
{
	CONTROL_LOCK_SCOPE();
	const struct named_key *key;
	int rc = 0;

	TAILQ_FOREACH(key, &keys, link)
		rc = rc ?: visit(arg, key->name, &key->key, key->is_inline);
	return rc;
}

static unsigned hex_value(char digit)
{
	return digit <= '9' ? digit - '0' : (digit | ' ') - 'a' + 10;
}

static int read_key(json_object *params, struct xts_key *key)
{
	const char *halves[] = { control_get_string(params, "key") ?: "",
				 control_get_string(params, "key2") ?: "" };
	size_t digits = strlen(halves[0]);

	if (strcmp(control_get_string(params, "cipher") ?: "", CIPHER) != 0)
		return core_fail(-ENOTSUP,
				 "Ferrule has only the cipher " CIPHER
				 "; copy a disk of AES_CBC, which is SPDK's default, with SPDK");
	for (int half = 0; half < 2; half++) {
		const char *text = halves[half];

		if ((digits != XTS_KEY_MAX && digits != XTS_KEY_MAX / 2) ||
		    strspn(text, HEX_DIGITS) != digits || text[digits])
			return core_fail(-EINVAL,
					 "give key and key2 as 32 hex digits each, or 64 each");
		for (size_t i = 0; i < digits; i += 2)
			key->bytes[key->size++] = hex_value(text[i]) << 4 | hex_value(text[i + 1]);
	}
	if (strcasecmp(halves[0], halves[1]) == 0)
		return core_fail(
			-EINVAL,
			"XTS is not safe if key and key2 are equal; give two different ones");
	key->tweak = strcmp(control_get_string(params, "tweak_mode") ?: "", CRYPTODEV_TWEAK) == 0
			     ? XTS_TWEAK_LOW_HALF
			     : XTS_TWEAK_HIGH_HALF;
	return 0;
}

static bool has_key(const struct control_object *object, const char *name)
{
	return object->kind == &kind.kind &&
	       strcmp(control_get_string(object->spec.params, "key_name"), name) == 0;
}

static const struct control_object *find_user(const char *name)
{
	CONTROL_FOREACH_OBJECT(user)
		if (has_key(user, name))
			return user;
	return NULL;
}

/* A bdev's fact "key_check" tells its key from any other, and gives nothing of the key away. */
static int check_key(const char *bdev, json_object *facts, const struct xts_key *key,
		     char check[CHECK_SIZE])
{
	const char *salt = control_get_string(facts, "uuid") ?: "",
		   *known = control_get_string(facts, "key_check");
	uint64_t digest;
	int rc = xts_digest(salt, strlen(salt), key->bytes, key->size, &digest);

	if (rc < 0)
		return rc;
	snprintf(check, CHECK_SIZE, "%016" PRIx64 "-%d", digest, key->tweak == XTS_TWEAK_LOW_HALF);
	if (known && strcmp(known, check) != 0)
		return core_fail(-EKEYREJECTED,
				 "wrong key: bdev %s was made with another of this name; give that "
				 "one, or delete the bdev",
				 bdev);
	return 0;
}

int crypt_rpc_add_key(const char *name, const struct xts_key *key, bool is_inline)
{
	CONTROL_LOCK_SCOPE();
	char check[CHECK_SIZE];
	int rc;

	if (!name[0] || strlen(name) > BDEV_NAME_MAX)
		return core_fail(-EINVAL, "give the key a name of 1 to %d bytes", BDEV_NAME_MAX);
	if (find_key(name))
		return core_fail(-EEXIST, "key %s: the name is taken; choose another", name);
	CONTROL_FOREACH_OBJECT(user)
		if (has_key(user, name) &&
		    (rc = check_key(user->name, user->spec.facts, key, check)) < 0)
			return rc;

	struct named_key *named = calloc(1, sizeof *named);

	if (!named)
		return control_fail_memory();
	named->key = *key;
	named->is_inline = is_inline;
	snprintf(named->name, sizeof named->name, "%s", name);
	TAILQ_INSERT_TAIL(&keys, named, link);
	return 0;
}

static int create_named_key(json_object *params, const char *name, bool is_inline)
{
	XTS_AUTO_WIPE struct xts_key key = { 0 };

	secret_forbid_dumps();
	return read_key(params, &key) ?: crypt_rpc_add_key(name, &key, is_inline);
}

static int create_key(struct control_call *call)
{
	return create_named_key(call->params, control_get_string(call->params, "name"), false);
}

static int destroy_key(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();
	const char *name = control_get_string(call->params, "key_name");
	const struct control_object *user = find_user(name);
	struct named_key *key = find_key(name);

	if (!key)
		return no_such_key();
	if (user)
		return core_fail(-EBUSY, "key %s is in use by bdev %s; delete that first", name,
				 user->name);
	forget_key(key);
	return 0;
}

static int get_keys(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();
	const char *name = control_get_string(call->params, "key_name");
	const struct named_key *key;

	if (name && !find_key(name))
		return no_such_key();
	call->result = control_new_array();
	TAILQ_FOREACH(key, &keys, link) {
		if (name && strcmp(key->name, name) != 0)
			continue;

		json_object *item = control_append_object(call->result);

		control_set_string(item, "name", key->name);
		control_set_string(item, "cipher", CIPHER);
		control_set_string(item, "tweak_mode",
				   key->key.tweak == XTS_TWEAK_LOW_HALF ? CRYPTODEV_TWEAK
									: SOFTWARE_TWEAK);
	}
	return 0;
}

/* ---- Bdevs ---- */

static int copy_key(const char *name, struct xts_key *copy)
{
	CONTROL_LOCK_SCOPE();
	const struct named_key *key = find_key(name);

	if (!key)
		return core_fail(-ENOKEY,
				 "it waits for its key %s, which is never saved; give that again "
				 "with `ferrulectl rpc accel_crypto_key_create`",
				 name);
	*copy = key->key;
	return 0;
}

static int fill(const struct control_step *step, struct bdev *base,
		struct crypt_layer_options *layer)
{
	struct bdev_info info;
	char check[CHECK_SIZE];
	int rc = copy_key(control_get_string(step->params, "key_name"), &layer->key)
			 ?: check_key(step->name, step->facts, &layer->key, check);

	if (rc < 0)
		return rc;
	control_fact_save("bdev", step->name, "key_check", control_new_text("%s", check));
	bdev_get_info(base, &info);
	layer->sector_size = info.block_size;
	layer->passes_discards = control_get_bool(step->params, "discard");
	return 0;
}

static int start(const struct control_step *step)
{
	return crypt_rpc_start(step, fill);
}

static void report(const struct control_object *object, json_object *item)
{
	if (object->error == -ENOKEY && object->state != CONTROL_UP)
		control_set_string(item, "state", "waiting");
}

static int plan_bdev(struct control_call *call)
{
	const char *name = control_get_string(call->params, "key_name");

	if (!name || (call->origin == CONTROL_FROM_CALL && !find_key(name)))
		return no_such_key();
	return bdev_rpc_create(call);
}

/* In the older form a key comes with its bdev, and goes with it. */
static void name_inline_key(json_object *params, char name[INLINE_NAME_SIZE])
{
	snprintf(name, INLINE_NAME_SIZE, "%s_" CIPHER, control_get_string(params, "name"));
}

static void forget_inline_key(json_object *params)
{
	CONTROL_LOCK_SCOPE();
	char name[INLINE_NAME_SIZE];

	name_inline_key(params, name);

	struct named_key *key = find_key(name);

	if (key && key->is_inline && !find_user(name))
		forget_key(key);
}

static int take_inline_key(json_object *params)
{
	char name[INLINE_NAME_SIZE];

	if (control_get_string(params, "crypto_pmd"))
		return core_fail(-EINVAL,
				 "crypto_pmd leaves open which tweak the data has; give the key "
				 "with `ferrulectl rpc accel_crypto_key_create`, and if DPDK's "
				 "drivers wrote the data, with tweak_mode " CRYPTODEV_TWEAK);
	name_inline_key(params, name);
	control_set_string(params, "key_name", name);
	return create_named_key(params, name, true);
}

/* A transaction copies its parameters, so any key is taken out of them first. */
static int create_bdev(struct control_call *call)
{
	static const char *const inline_params[] = { "key", "key2", "cipher", "crypto_pmd" };
	int rc = control_get_string(call->params, "key_name") ? 0 : take_inline_key(call->params);

	control_params_wipe(call->method->params, call->params);
	for (size_t i = 0; i < CORE_ARRAY_SIZE(inline_params); i++)
		control_unset(call->params, inline_params[i]);
	if (rc == 0 && (rc = control_transact(call, plan_bdev, NULL)) < 0)
		forget_inline_key(call->params);
	return rc;
}

static int delete_bdev(struct control_call *call)
{
	int rc = control_transact(call, bdev_rpc_delete, NULL);

	forget_inline_key(call->params);
	return rc;
}

/* clang-format off */
static const struct bdev_kind kind = {
	.kind = { CRYPT_KIND("crypto", start), .report = report },
	.resize = crypt_rpc_resize,
};

const struct control_method crypt_spdk_methods[] = {
	{
		.name = "accel_crypto_key_create",
		.help = "Gives a key for bdev_crypto_create. It is never saved: after a restart, give it again.",
		.run = create_key,
		.phase = CONTROL_PHASE_OPTIONS,
		.params_code = CONTROL_PARSE_ERROR,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(
			CONTROL_PARAM("name", STRING, REQUIRED, "the key's name"),
			CONTROL_PARAM("cipher", STRING, REQUIRED, CIPHER),
			CONTROL_PARAM("key", SECRET, REQUIRED, "32 or 64 hex digits"),
			CONTROL_PARAM("key2", SECRET, OPTIONAL, "as many others, for the tweak"),
			CONTROL_PARAM("tweak_mode", CHOICE, OPTIONAL,
				      "as in SPDK's software module (the default), or in its dpdk_cryptodev",
				      CONTROL_CHOICES(SOFTWARE_TWEAK, CRYPTODEV_TWEAK))),
	}, {
		.name = "accel_crypto_key_destroy",
		.help = "Wipes a key that no bdev uses.",
		.run = destroy_key,
		.params_code = CONTROL_PARSE_ERROR,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(CONTROL_PARAM("key_name", STRING, REQUIRED, "the key's name")),
	}, {
		.name = "accel_crypto_keys_get",
		.help = "Lists each key's `name`, `cipher` and `tweak_mode`, but never the key.",
		.run = get_keys,
		.params_code = CONTROL_PARSE_ERROR,
		.failure_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_PARAMS(CONTROL_PARAM("key_name", STRING, OPTIONAL, "only this one")),
	}, {
		.name = "bdev_crypto_create",
		.help = "Encrypts a bdev with AES-XTS and no header, now or when that appears.",
		.plan = plan_bdev,
		.run = create_bdev,
		.kind = &kind.kind,
		.params_code = CONTROL_PARSE_ERROR,
		.params = CONTROL_PARAMS(
			BDEV_NAME_PARAM,
			CRYPT_BASE_PARAM,
			CONTROL_PARAM("key_name", STRING, OPTIONAL, "a key of accel_crypto_key_create"),
			CONTROL_PARAM("cipher", STRING, OPTIONAL, "or, with the next two, a new key NAME_" CIPHER),
			CONTROL_PARAM("key", SECRET, OPTIONAL, "as there"),
			CONTROL_PARAM("key2", SECRET, OPTIONAL, "likewise"),
			CONTROL_PARAM("crypto_pmd", STRING, OPTIONAL, "ignored beside key_name, and otherwise refused"),
			CONTROL_PARAM("discard", BOOL, OPTIONAL, CRYPT_DISCARD_HELP),
			BDEV_UUID_PARAM),
	},
	BDEV_DELETE_METHOD("bdev_crypto_delete", kind, .run = delete_bdev, .params_code = CONTROL_INVALID_PARAMS),
	{ 0 },
};
/* clang-format on */
