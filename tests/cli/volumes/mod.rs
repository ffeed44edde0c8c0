//! Filesystems that lack calls, and volumes that are short of room.
