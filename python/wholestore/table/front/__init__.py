"""Tables as users see them: the checks of what they pass, and the ways to make one."""
