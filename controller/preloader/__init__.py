"""The program in a preloader Pod. It calls launchers, and never the API server."""
