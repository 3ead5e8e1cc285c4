"""The rules of NGSI v2. Nothing here knows of RBMQ or of the HTTP server."""
