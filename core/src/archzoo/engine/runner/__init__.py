"""Running one scheduled step on the device."""
