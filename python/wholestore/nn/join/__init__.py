"""Tables under DDP's `join()`, where a rank that has run out of batches still owns rows."""
