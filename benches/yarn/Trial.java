package tightknit.yarn;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.StringJoiner;
import java.util.TreeSet;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.util.ReflectionUtils;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.DevicePlugin;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.DevicePluginScheduler;

/**
 * One plugin's life in a new JVM. It prints the nanoseconds of its start and of each allocation on
 * one line, and the sets' costs on the next.
 */
final class Trial {
  static final int ALLOCATIONS = 301;

  public static void main(String[] arguments) throws Exception {
    Configuration site = new Configuration(false);
    site.set(Settings.BINARY, arguments[1]);
    site.set(Settings.WEIGHTS, "hadoop");
    site.set(Settings.ROOT, Machine.FOLDER.toString());
    Object plugin = ReflectionUtils.newInstance(Class.forName(arguments[0]), site);
    long start = System.nanoTime();
    List<Device> all = new ArrayList<>(((DevicePlugin) plugin).getDevices());
    StringJoiner times = new StringJoiner(" ").add(Long.toString(System.nanoTime() - start));
    StringJoiner costs = new StringJoiner(" ");

    Random random = new Random(7450);
    for (int call = 0; call < ALLOCATIONS; call++) {
      // Each question is one for which Hadoop's plugin looks at the links.
      Collections.shuffle(all, random);
      Set<Device> free = new TreeSet<>(call == 0 ? all : all.subList(0, 3 + random.nextInt(all.size() - 2)));
      int count = call == 0 ? 4 : 2 + random.nextInt(free.size() - 2);
      Map<String, String> environment = Map.of(GpuPlugin.POLICY_VARIABLE, call % 2 == 0 ? "PACK" : "SPREAD");
      start = System.nanoTime();
      Set<Device> chosen = ((DevicePluginScheduler) plugin).allocateDevices(free, count, environment);
      times.add(Long.toString(System.nanoTime() - start));
      costs.add(Integer.toString(Meshes.cost(chosen)));
    }
    System.out.println(times);
    System.out.println(costs);
  }
}
