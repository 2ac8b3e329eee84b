package tightknit.yarn;

import java.io.IOException;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.metrics2.lib.DefaultMetricsSystem;
import org.apache.hadoop.yarn.server.nodemanager.ContainerExecutor;
import org.apache.hadoop.yarn.server.nodemanager.NodeManager;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.resourceplugin.deviceframework.DevicePluginAdapter;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;

/** A real ResourceManager and a real NodeManager with the plugin, in this process and on loopback. */
final class Cluster {
  final Configuration conf;
  final ResourceManager resourceManager = new ResourceManager();
  final NodeManager nodeManager = new NodeManager();
  final Path logs = Machine.FOLDER.resolve("logs");

  Cluster(Machine machine) throws IOException {
    conf = Framework.settings(machine.site, GpuPlugin.class);
    for (String server : new String[] {"", "scheduler.", "resource-tracker.", "admin.", "webapp."}) {
      conf.set("yarn.resourcemanager." + server + "address", freeAddress());
    }
    for (String server : new String[] {"", "localizer.", "webapp."}) {
      conf.set("yarn.nodemanager." + server + "address", freeAddress());
    }
    conf.set("hadoop.tmp.dir", Machine.FOLDER.resolve("tmp").toString());
    conf.set("hadoop.http.authentication.signature.secret.file", machine.write("secret", "test").toString());
    conf.set("yarn.nodemanager.log-dirs", logs.toString());
    conf.setClass("yarn.nodemanager.container-executor.class", UnprivilegedExecutor.class, ContainerExecutor.class);
    conf.set("yarn.nodemanager.disk-health-checker.enable", "false");
    conf.set("yarn.nodemanager.container-monitor.enabled", "false");
    conf.set("yarn.nodemanager.env-whitelist", "PATH,LD_LIBRARY_PATH");
    conf.set("yarn.nodemanager.admin-env.JAVA_HOME", System.getProperty("java.home"));
    // With no HDFS, a job's files pass through the home folder.
    conf.set(
        "yarn.nodemanager.admin-env.JAVA_TOOL_OPTIONS",
        "-XX:TieredStopAtLevel=1 -Duser.home=" + System.getProperty("user.home"));
    conf.set("yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", "100");
    conf.set("yarn.scheduler.capacity.root.queues", "default");
    conf.set("yarn.scheduler.capacity.root.default.capacity", "100");
    conf.set(
        "yarn.scheduler.capacity.resource-calculator", "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator");
    // The application's master finds these settings, and Hadoop, on its class path.
    Path site = machine.write("conf/yarn-site.xml", "");
    conf.set("yarn.application.classpath", site.getParent() + "," + System.getProperty("java.class.path"));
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

  DevicePluginAdapter gpus() {
    return (DevicePluginAdapter)
        nodeManager.getNMContext().getResourcePluginManager().getNameToPlugins().get(GpuPlugin.RESOURCE);
  }

  void stop() {
    nodeManager.stop();
    resourceManager.stop();
    if (nodeManager.getNMContext() != null) {
      ((GpuPlugin) gpus().getDevicePlugin()).stop();
    }
  }
}
