"""Download Apache Kafka's jars with Maven into the user's cache directory, and run its classes."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

KAFKA_VERSION = os.environ.get("TURNOUT_TEST_KAFKA_VERSION", "4.4.0")
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turnout"
JAR_DIRECTORY = CACHE_DIRECTORY / f"kafka-{KAFKA_VERSION}"

# A test broker runs for minutes, so startup time matters more than peak throughput.
JVM_FLAGS = [
    "-Xmx512m",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Dlog4j2.level=WARN",
    "-Dfile.encoding=UTF-8",
]


def is_available():
    return bool(shutil.which("java") and (JAR_DIRECTORY.exists() or shutil.which("mvn")))


def build_java_command(main_class, *arguments, class_directory=None, properties=None):
    """Return the command line that runs `main_class`. Download the jars first if they are not cached."""
    if not JAR_DIRECTORY.exists():
        _download_jars()
    class_path = os.pathsep.join(
        filter(None, [f"{JAR_DIRECTORY}/*", class_directory and str(class_directory)])
    )
    system_properties = [f"-D{name}={value}" for name, value in (properties or {}).items()]
    return ["java", *JVM_FLAGS, *system_properties, "-cp", class_path, main_class, *map(str, arguments)]


def compile_plugin(source_file, output_directory):
    """Compile a broker plugin against Kafka's jars."""
    if not JAR_DIRECTORY.exists():
        _download_jars()
    run_command(["javac", "-proc:none", "-cp", f"{JAR_DIRECTORY}/*", "-d", output_directory, source_file])


def run_command(command, stdin=None):
    """Run `command`, and raise RuntimeError with its output if its exit status is not 0."""
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=280)
    if result.returncode != 0:
        raise RuntimeError(
            f"{command[0]} exited with status {result.returncode}:\n{result.stdout}{result.stderr}"
        )


def _download_jars():
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    # The rename is atomic, so an interrupted download never leaves an incomplete JAR_DIRECTORY.
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
        output_directory = Path(temporary_directory) / "jars"
        maven = ["mvn", "--batch-mode", "--quiet", "--file", str(Path(__file__).with_name("pom.xml"))]
        options = [
            f"-Dkafka.version={KAFKA_VERSION}",
            "-DincludeScope=runtime",
            f"-DoutputDirectory={output_directory}",
        ]
        # The validate phase enforces the Java and Maven versions in pom.xml.
        run_command([*maven, *options, "validate", "dependency:copy-dependencies"])
        if not JAR_DIRECTORY.exists():
            output_directory.rename(JAR_DIRECTORY)
