/* Preloaded, it makes libgcrypt run the code that it has for CPUs with plain AES-NI. */
#include <gcrypt.h>

__attribute__((constructor)) static void disable_vaes(void)
{
	gcry_control(GCRYCTL_DISABLE_HWF, "intel-vaes-vpclmul", NULL);
}
