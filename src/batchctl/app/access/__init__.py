"""Who a caller is, and what that caller may see."""
