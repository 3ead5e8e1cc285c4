"""Options for the JVMs that tests start."""

# A JVM that lives for a minute never earns back what its optimizing compiler and its collector's
# threads cost. Without that compiler the room for code would shrink to less than Spark needs.
BRIEF_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC"
