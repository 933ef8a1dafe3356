/* What the methods for LUKS and those of SPDK share. */
#pragma once

#include "bdev/modules/crypt/layer.h"
#include "bdev/rpc.h"

extern const struct control_method crypt_luks_methods[], crypt_spdk_methods[];
extern const struct control_layer crypt_luks_option;
extern const struct control_takeover crypt_takeover;

#define CRYPT_KIND(type_, start_)                                               \
	BDEV_KIND(type_), .need = "base_bdev_name", .role = CONTROL_TAKES_OVER, \
		.is_envelope = true, .can_stand_by = control_always, .start = (start_)
#define CRYPT_DISCARD_HELP "pass discards down, which shows which parts are in use"
#define CRYPT_BASE_PARAM \
	CONTROL_PARAM("base_bdev_name", STRING, REQUIRED, "the bdev that holds the ciphertext")

/* Makes the step's layer, with the key and layout that `fill` finds for its base. */
int crypt_rpc_start(const struct control_step *step,
		    int (*fill)(const struct control_step *step, struct bdev *base,
				struct crypt_layer_options *layer));
int crypt_rpc_resize(const struct bdev_info *info, uint64_t size);

/* The keys of SPDK's methods. One that `is_inline` came with its bdev, and goes with it. */
int crypt_rpc_add_key(const char *name, const struct xts_key *key, bool is_inline);
int crypt_rpc_visit_keys(int (*visit)(void *arg, const char *name, const struct xts_key *key,
				      bool is_inline),
			 void *arg);
void crypt_rpc_wipe_keys(void);

/* Does what luks_unlock() would, if a predecessor had this volume open. */
bool crypt_rpc_inherit_volume(struct crypt_layer_options *layer);
