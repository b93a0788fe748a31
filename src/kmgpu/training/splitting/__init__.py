"""The step on several devices, and the check that it equals the step on one."""
