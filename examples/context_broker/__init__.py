"""An NGSI v2 context broker on RBMQ. docs/context-broker.md describes it."""
