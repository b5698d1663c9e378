"""What every signature and backend shares: the request, its checks, the operators and the router."""
