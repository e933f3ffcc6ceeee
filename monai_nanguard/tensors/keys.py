"""Which keys of a sample hold inputs and which hold targets, by the start of their names."""

INPUT_KEYS = ("image", "img", "input")
TARGET_KEYS = ("label", "seg", "mask", "box", "target", "gt")
