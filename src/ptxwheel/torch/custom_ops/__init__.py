"""`custom_op`, which makes a torch operator of any kernel. It knows nothing of attention."""
