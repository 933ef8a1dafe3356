/*
 * TLS 1.3 on a non-blocking socket, as NVMe/TCP has it: with a pre-shared key, and no certificate.
 * One thread uses a session at a time. The handshake takes a control thread; after it, a reactor
 * may send and receive.
 */
#pragma once

#include <sys/uio.h>

#include "nvmf_common/psk.h"

struct nvmf_tls;

/* Fills in the key that a host has for a subsystem, or returns false if it has none. */
typedef bool nvmf_tls_find_fn(void *arg, const char *hostnqn, const char *subnqn,
			      struct nvme_key *key);

/* A session never closes `fd`. */
int nvmf_tls_connect(int fd, const struct nvmf_psk *psk, struct nvmf_tls **tls);
/* `find` runs inside nvmf_tls_handshake(). */
int nvmf_tls_accept(int fd, nvmf_tls_find_fn *find, void *arg, struct nvmf_tls **tls);
/* It sends nothing. Accepts NULL. */
void nvmf_tls_destroy(struct nvmf_tls *tls);

/*
 * Goes as far as the socket lets it. Returns 0 when done, or the poll(2) events to wait for before
 * the next call, or fails with a message that leaves it to the caller to name the connection.
 */
int nvmf_tls_handshake(struct nvmf_tls *tls);
/* After the handshake of an accepted session: whose key it was, and for which subsystem. */
const struct nvmf_psk_claim *nvmf_tls_claim(const struct nvmf_tls *tls);

/*
 * Like sendmsg(2) and recvmsg(2), with errno, but for two rules. Bytes that were offered and not
 * taken must be offered again, first. And a short read does not mean that nothing is left: call
 * until EAGAIN before waiting for the socket. A forged or damaged record gives EBADMSG.
 */
ssize_t nvmf_tls_send(struct nvmf_tls *tls, const struct iovec *vectors, unsigned count);
ssize_t nvmf_tls_receive(struct nvmf_tls *tls, const struct iovec *vectors, unsigned count);
