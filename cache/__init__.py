"""A generic Kubernetes informer: credentials, requests, list and watch, store."""
