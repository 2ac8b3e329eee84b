package tightknit.yarn;

import java.io.IOException;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.TreeMap;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.metrics2.lib.DefaultMetricsSystem;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.server.nodemanager.ContainerExecutor;
import org.apache.hadoop.yarn.server.nodemanager.NodeManager;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.deviceframework.DeviceMappingManager;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.deviceframework.DevicePluginAdapter;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;

/**
 * A real ResourceManager and a real NodeManager with the plugin, in this process and on loopback.
 */
final class Cluster {
  final Configuration conf;
  private final ResourceManager resourceManager = new ResourceManager();
  private final NodeManager nodeManager = new NodeManager();

  Cluster(Machine machine) throws IOException {
    conf = Framework.settings(machine.site, GpuPlugin.class);
    for (String server :
        new String[] {"", "scheduler.", "resource-tracker.", "admin.", "webapp."}) {
      conf.set("yarn.resourcemanager." + server + "address", freeAddress());
    }
    for (String server : new String[] {"", "localizer.", "webapp."}) {
      conf.set("yarn.nodemanager." + server + "address", freeAddress());
    }
    conf.set("hadoop.tmp.dir", Machine.FOLDER.resolve("tmp").toString());
    conf.set(
        "hadoop.http.authentication.signature.secret.file",
        machine.write("secret", "test").toString());
    conf.set("yarn.nodemanager.log-dirs", Machine.FOLDER.resolve("logs").toString());
    conf.setClass(
        "yarn.nodemanager.container-executor.class",
        UnprivilegedExecutor.class,
        ContainerExecutor.class);
    conf.set("yarn.nodemanager.disk-health-checker.enable", "false");
    // Even without the checker, a NodeManager starts by rejecting folders on a disk over 90 % full.
    conf.set(
        "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage", "100");
    conf.set("yarn.nodemanager.container-monitor.enabled", "false");
    conf.set("yarn.nodemanager.log.retain-seconds", "0");
    conf.set("yarn.nodemanager.process-kill-wait.ms", "500");
    conf.set("yarn.resourcemanager.am.max-attempts", "1");
    conf.set("yarn.nodemanager.admin-env.PATH", System.getenv("PATH"));
    conf.set("yarn.nodemanager.admin-env.JAVA_HOME", System.getProperty("java.home"));
    // With no HDFS, a job's files pass through the home folder.
    conf.set(
        "yarn.nodemanager.admin-env.JAVA_TOOL_OPTIONS",
        "-XX:TieredStopAtLevel=1 -Duser.home=" + System.getProperty("user.home"));
    conf.set("yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", "100");
    conf.set("yarn.scheduler.capacity.root.queues", "default");
    conf.set("yarn.scheduler.capacity.root.default.capacity", "100");
    conf.set(
        "yarn.scheduler.capacity.resource-calculator",
        "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator");
    // The application's master finds these settings, and Hadoop, on its class path.
    Path site = machine.write("conf/yarn-site.xml", "");
    conf.set(
        "yarn.application.classpath",
        site.getParent() + "," + System.getProperty("java.class.path"));
    try (OutputStream file = Files.newOutputStream(site)) {
      conf.writeXml(file);
    }
  }

  static String freeAddress() throws IOException {
    try (ServerSocket socket = new ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"))) {
      return "127.0.0.1:" + socket.getLocalPort();
    }
  }

  void start() {
    DefaultMetricsSystem.setMiniClusterMode(true);
    resourceManager.init(new Configuration(conf));
    resourceManager.start();
    nodeManager.init(new Configuration(conf));
    nodeManager.start();
  }

  private DevicePluginAdapter gpus() {
    return (DevicePluginAdapter)
        nodeManager
            .getNMContext()
            .getResourcePluginManager()
            .getNameToPlugins()
            .get(GpuPlugin.RESOURCE);
  }

  /** Each container's GPUs, as JSON lists. */
  Map<String, String> assignments() {
    DeviceMappingManager manager = gpus().getDeviceMappingManager();
    Map<String, String> assignments = new TreeMap<>();
    for (ContainerId id : manager.getAllUsedDevices().get(GpuPlugin.RESOURCE).values()) {
      assignments.put(
          id.toString(),
          "[" + Fixture.ids(manager.getAllocatedDevices(GpuPlugin.RESOURCE, id)) + "]");
    }
    return assignments;
  }

  /** What the applications' users are told. */
  String diagnostics() {
    StringBuilder all = new StringBuilder();
    resourceManager
        .getRMContext()
        .getRMApps()
        .values()
        .forEach(app -> all.append(app.getDiagnostics()));
    return all.toString();
  }

  void stop() {
    nodeManager.stop();
    resourceManager.stop();
    if (nodeManager.getNMContext() != null) {
      ((GpuPlugin) gpus().getDevicePlugin()).stop();
    }
  }
}
