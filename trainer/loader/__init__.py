"""Which samples each step holds, and how they become batches on the device."""
