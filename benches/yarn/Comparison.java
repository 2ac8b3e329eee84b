package tightknit.yarn;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.File;
import java.io.IOException;
import java.math.BigDecimal;
import java.math.MathContext;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.apache.hadoop.util.VersionInfo;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.com.nvidia.NvidiaGPUPluginForRuntimeV2;

/** Runs trials of both plugins in turn. It fails if their sets differ in cost, or an aim is missed. */
final class Comparison {
  private static final String[] FIGURES = {"start", "first", "start_and_first", "later_median", "later_worst"};
  private static final String[] TITLES = {"Start", "First", "Start and first", "Later, median", "Later, worst"};
  private static final int TRIAL_MINUTES = 10;

  public static void main(String[] arguments) throws Exception {
    ObjectMapper json = new ObjectMapper();
    ObjectNode report = json.createObjectNode().put("hadoop", VersionInfo.getVersion()).put("simulated", true);
    ArrayNode results = report.putArray("results");
    boolean meetsAims = true;
    System.out.printf("Simulated GPUs, Hadoop %s%n%n", VersionInfo.getVersion());
    System.out.println("| GPUs | Call | Hadoop's plugin | Tightknit | Times faster |\n|---|---|---|---|---|");
    for (int gpus : new int[] {8, 16, 20}) {
      Meshes.install(gpus);
      List<double[]> theirs = new ArrayList<>();
      List<double[]> ours = new ArrayList<>();
      for (int round = gpus < 20 ? 5 : 1; round > 0; round--) {
        String costs = trial(NvidiaGPUPluginForRuntimeV2.class, arguments[0], theirs);
        if (!costs.equals(trial(GpuPlugin.class, arguments[0], ours))) {
          throw new IllegalStateException("the sets differ in cost; see plugins/yarn/target/tests.log");
        }
      }
      ObjectNode result = results.addObject().put("gpus", gpus);
      double[] hadoop = figures(theirs);
      double[] tightknit = figures(ours);
      for (int at = 0; at < FIGURES.length; at++) {
        double ratio = hadoop[at] / tightknit[at];
        result.putObject(FIGURES[at]).put("hadoop_ms", hadoop[at]).put("tightknit_ms", tightknit[at]).put("ratio", ratio);
        System.out.printf(
            "| %d | %s | %s ms | %s ms | %s |%n", gpus, TITLES[at], round(hadoop[at]), round(tightknit[at]), round(ratio));
      }
      meetsAims &= result.at("/later_worst/tightknit_ms").asDouble() <= 10;
      meetsAims &= gpus != 16 || result.at("/first/ratio").asDouble() >= 100;
    }
    json.writerWithDefaultPrettyPrinter().writeValue(new File(arguments[1]), report.put("meets_aims", meetsAims));
    System.out.println("\nAims (first 100 times faster at 16 GPUs, none later over 10 ms): " + (meetsAims ? "met" : "MISSED"));
    System.exit(meetsAims ? 0 : 1);
  }

  /** Adds the milliseconds to {@code trials}, and returns the costs. */
  private static String trial(Class<?> plugin, String binary, List<double[]> trials) throws Exception {
    File output = Machine.FOLDER.resolve("trial").toFile();
    Process java =
        new ProcessBuilder("java", "-Xmx2g", Trial.class.getName(), plugin.getName(), binary)
            .inheritIO()
            .redirectOutput(output)
            .start();
    if (!java.waitFor(TRIAL_MINUTES, TimeUnit.MINUTES) || java.exitValue() != 0) {
      java.destroyForcibly();
      throw new IOException(plugin.getSimpleName() + " failed, or took over " + TRIAL_MINUTES + " minutes");
    }
    List<String> lines = Files.readAllLines(output.toPath());
    trials.add(Arrays.stream(lines.get(0).split(" ")).mapToDouble(time -> Long.parseLong(time) / 1e6).toArray());
    return lines.get(1);
  }

  private static double[] figures(List<double[]> trials) {
    double[] later = trials.stream().flatMapToDouble(times -> Arrays.stream(times).skip(2)).sorted().toArray();
    return new double[] {
      median(trials.stream().mapToDouble(times -> times[0]).toArray()),
      median(trials.stream().mapToDouble(times -> times[1]).toArray()),
      median(trials.stream().mapToDouble(times -> times[0] + times[1]).toArray()),
      median(later),
      later[later.length - 1]
    };
  }

  private static String round(double figure) {
    return new BigDecimal(figure, new MathContext(2)).toPlainString();
  }

  private static double median(double[] values) {
    return Arrays.stream(values).sorted().toArray()[values.length / 2];
  }
}
