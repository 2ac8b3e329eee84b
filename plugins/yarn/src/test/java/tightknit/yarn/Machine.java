package tightknit.yarn;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.StandardCopyOption;
import java.util.ArrayList;
import java.util.List;
import java.util.function.IntUnaryOperator;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileUtil;

/**
 * A simulated GPU machine: its {@code nvidia-smi}, {@code /proc} and {@code /dev}. A JVM cannot
 * change its own environment, so there is one at a time, in the folder that the variables name.
 */
final class Machine {
  static final Path FOLDER = Paths.get(System.getenv("FAKE_DIR"));
  private static final String NVML = "libnvidia-ml.so.1";

  /** The settings that point the plugin here. */
  final Configuration site = new Configuration(false);

  private final List<String> rows = new ArrayList<>();

  Machine(Path matrix, int gpus) throws IOException {
    this(Files.readAllBytes(matrix), gpus, index -> index);
  }

  Machine(byte[] matrix, int gpus, IntUnaryOperator minorOfIndex) throws IOException {
    FileUtil.fullyDelete(FOLDER.toFile());
    Files.createDirectories(FOLDER.resolve("dev"));
    Files.write(FOLDER.resolve("matrix"), matrix);
    for (int index = 0; index < gpus; index++) {
      int minor = minorOfIndex.applyAsInt(index);
      rows.add(String.format("%d, 00000000:%02X:00.0", index, bus(index)));
      write("dev/nvidia" + minor, "");
      write(
          information(index),
          "Model: \t\t Simulated\nGPU UUID: \t GPU-????\nDevice Minor: \t " + minor + "\n");
    }
    write("gpus", String.join("\n", rows) + "\n");
    script(
        "smi",
        "cd \"${0%/*}\"; if [ \"$1\" = topo ]; then cat matrix; else cat gpus; ! grep -q Unable"
            + " gpus; fi");
    // Hadoop looks at /dev through this program.
    script(
        "stat",
        "case \"$2 $3\" in '%t:%T /dev/nvidia'*) printf 'c3:%x\\n"
            + "' \"${3#/dev/nvidia}\" ;; '%F /dev/nvidia'*) echo character special file ;; *) exec"
            + " /usr/bin/stat \"$@\" ;; esac");
    // It does not load, and so hides the NVML of a machine with real GPUs.
    write(NVML, "");
    site.set(Settings.ROOT, FOLDER.toString());
    site.set(Settings.DEADLINE, "20000");
  }

  /** The numbers of the fake NVML. */
  private static int bus(int index) {
    return 0x10 + index;
  }

  static String information(int index) {
    return String.format("proc/driver/nvidia/gpus/0000:%02x:00.0/information", bus(index));
  }

  /** Has the binary read the fake NVML's eight GPUs. */
  void installNvml(Path source) throws IOException, InterruptedException {
    String library = FOLDER.resolve(NVML).toString();
    Process cc =
        new ProcessBuilder("cc", "-shared", "-fPIC", "-o", library, source.toString())
            .inheritIO()
            .start();
    if (cc.waitFor() != 0) {
      throw new IOException("cannot build " + source);
    }
  }

  /** Takes a GPU off the bus, after which the later ones move up. */
  void lose(int index) throws IOException {
    rows.remove(index);
    StringBuilder gpus = new StringBuilder();
    gpus.append(
        String.format(
            "Unable to determine the device handle for GPU0000:%02X:00.0: Unknown Error%n",
            bus(index)));
    for (int place = 0; place < rows.size(); place++) {
      gpus.append(rows.get(place).replaceFirst("[0-9]+", Integer.toString(place))).append('\n');
    }
    Files.move(
        write("next", gpus.toString()), FOLDER.resolve("gpus"), StandardCopyOption.ATOMIC_MOVE);
  }

  Path script(String name, String body) throws IOException {
    Path file = write(name, "#!/bin/sh\n" + body + "\n");
    FileUtil.setExecutable(file.toFile(), true);
    return file;
  }

  Path write(String name, String text) throws IOException {
    Path file = FOLDER.resolve(name);
    Files.createDirectories(file.getParent());
    return Files.write(file, text.getBytes(UTF_8));
  }
}
