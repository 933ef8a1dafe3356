/*
 * DH-HMAC-CHAP's messages and arithmetic, as in the NVMe base specification. The host sends
 * Negotiate, Reply and, if the controller is to prove itself too, Success2; it fetches Challenge
 * and Success1 in between. The arithmetic takes milliseconds, so it is not for reactors.
 */
#pragma once

#include "nvmf_common/secret.h"

#define DHCHAP_SECURITY_PROTOCOL 0xe9010100 /* DH-HMAC-CHAP, with both specific fields 1 */
#define DHCHAP_VALUE_MAX 1024

/* A message's type in the low byte, and its identifier in the high. */
enum dhchap_kind {
	DHCHAP_NEGOTIATE = 0x0000,
	DHCHAP_CHALLENGE = 0x0101,
	DHCHAP_REPLY = 0x0201,
	DHCHAP_SUCCESS1 = 0x0301,
	DHCHAP_SUCCESS2 = 0x0401,
	DHCHAP_FAILURE2 = 0xf000,
	DHCHAP_FAILURE1 = 0xf100,
};

enum dhchap_explanation {
	DHCHAP_FAILED = 1,
	DHCHAP_PROTOCOL_UNUSABLE,
	DHCHAP_CONCATENATION_MISMATCH,
	DHCHAP_HASH_UNUSABLE,
	DHCHAP_GROUP_UNUSABLE,
	DHCHAP_INCORRECT_PAYLOAD,
	DHCHAP_INCORRECT_MESSAGE,
};

struct __attribute__((packed)) dhchap_message {
	uint16_t kind;
	uint16_t reserved;
	uint16_t transaction;
	union {
		struct {
			uint8_t secure_channel, protocol_count;
			uint8_t protocol, reserved, hash_count, group_count;
			uint8_t hashes[30], groups[30];
		} negotiate;
		struct {
			uint8_t reason, explanation;
		} failure;
		/* The DH-HMAC-CHAP messages, each of which leaves some of this reserved. */
		struct __attribute__((packed)) {
			uint8_t hash_size, reserved2;
			union {
				uint8_t hash;	/* Challenge */
				uint8_t mutual; /* Reply and Success1: bit 0 */
			};
			uint8_t group;
			uint16_t dh_size;
			uint32_t sequence;
			uint8_t values[2 * EVP_MAX_MD_SIZE + DHCHAP_VALUE_MAX];
		};
	};
};

#define DHCHAP_SIZE_THROUGH(member) \
	(offsetof(struct dhchap_message, member) + sizeof((struct dhchap_message *)0)->member)

_Static_assert(DHCHAP_SIZE_THROUGH(negotiate) == 72 && DHCHAP_SIZE_THROUGH(sequence) == 16,
	       "wire formats");

#define DHCHAP_GROUPS 6

/* By the specification's identifiers. The first is the null group, which agrees on no key. */
extern const struct dhchap_group {
	const char *name;
	size_t size; /* of a public value */
} dhchap_groups[DHCHAP_GROUPS];

/* What both ends know of one transaction. Zero it to start, and end it with dhchap_wipe(). */
struct dhchap {
	const char *hostnqn, *subnqn;
	uint16_t transaction;
	struct nvmf_secret host_secret, ctrlr_secret;

	/* From the challenge on. */
	const EVP_MD *hash;
	size_t hash_size;
	unsigned group;
	EVP_PKEY *own;
	uint8_t session_key[EVP_MAX_MD_SIZE];
};

void dhchap_wipe(struct dhchap *chap);

/* Each of these returns whether OpenSSL did it. The first two do nothing in the null group. */

/* Makes a fresh key pair, and writes its public value. */
bool dhchap_make_key(struct dhchap *chap, uint8_t *ours);
/* Derives the session key from that pair and the other end's value. */
bool dhchap_agree(struct dhchap *chap, const uint8_t *theirs);
/* Makes a challenge of the hash's size, and its sequence number, which is never 0. */
bool dhchap_challenge(const struct dhchap *chap, uint8_t *challenge, uint32_t *sequence);
/* Computes what the host, or else the controller, must answer to a challenge. */
bool dhchap_respond(const struct dhchap *chap, bool as_host, const uint8_t *challenge,
		    uint32_t sequence, uint8_t *response);
