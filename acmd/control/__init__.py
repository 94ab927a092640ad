"""The operators' doors: the control socket and metrics. They know the resolver only by its frozen reports."""
