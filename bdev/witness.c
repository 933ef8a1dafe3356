/* Keeps the witnesses of a channel told whether a block that is written back might land late. */
#include "bdev/layer.h"

void bdev_witnesses_tell(struct bdev_witnesses *witnesses, enum bdev_danger danger)
{
	struct bdev_witness *witness;

	witnesses->danger = danger;
	LIST_FOREACH(witness, &witnesses->list, link)
		witness->tell(witness, danger);
}

void bdev_witness_move(struct bdev_witness *witness, struct bdev_channel *channel)
{
	if (witness->among) {
		LIST_REMOVE(witness, link);
		/* Its user's own blocks have all landed. */
		if (!channel && witness->among->danger != BDEV_DANGER_DEAD_SERVER)
			witness->tell(witness, BDEV_DANGER_NONE);
	}
	witness->among = channel ? &channel->witnesses : NULL;
	if (channel) {
		LIST_INSERT_HEAD(&channel->witnesses.list, witness, link);
		witness->tell(witness, channel->witnesses.danger);
	}
}
