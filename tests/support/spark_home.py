"""A SPARK_HOME with which the installed Spark starts sooner."""

# A JVM that lives for a minute never earns back what its optimizing compiler and its collector's
# threads cost. Without that compiler the room for code would shrink to less than Spark needs.
BRIEF_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m -XX:+UseSerialGC"


def make_spark_home(folder, package):
    """It has no pyspark.zip, which each Python worker would spend a second compiling.

    The workers import the installed `package` in its place, which is the same code.
    """
    for name in ("bin", "jars"):
        (folder / name).symlink_to(package / name)
    (folder / "conf").mkdir()
    (folder / "conf" / "spark-defaults.conf").write_text(
        f"spark.driver.extraJavaOptions {BRIEF_JVM}\nspark.executor.extraJavaOptions {BRIEF_JVM}\n"
    )
    return folder
