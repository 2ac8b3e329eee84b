package tightknit.yarn;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.StringJoiner;
import java.util.TreeSet;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.conf.Configured;
import org.apache.hadoop.yarn.exceptions.YarnRuntimeException;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.Device;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.DevicePlugin;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.DevicePluginScheduler;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.DeviceRegisterRequest;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.DeviceRuntimeSpec;
import org.apache.hadoop.yarn.server.nodemanager.api.deviceplugin.YarnRuntimeType;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Gives a NodeManager's containers their NVIDIA GPUs, in place of Hadoop's own plugin.
 *
 * <p>The choice is left to the {@code tightknit} binary. Hadoop's loader refuses inherited methods,
 * so all five are declared here.
 */
public final class GpuPlugin extends Configured implements DevicePlugin, DevicePluginScheduler {
  static final String RESOURCE = "nvidia.com/gpu";
  static final String POLICY_VARIABLE = "NVIDIA_TOPO_POLICY";
  private static final Logger LOG = LoggerFactory.getLogger(GpuPlugin.class);

  private Inventory inventory;
  private Helper helper;

  /** The ids of the GPUs that the helper last called failed. Used while the helper is down. */
  private final Set<Integer> failed = new TreeSet<>();

  /** Hadoop calls this, and then {@code setConf}. */
  public GpuPlugin() {}

  @Override
  public DeviceRegisterRequest getRegisterRequestInfo() {
    return DeviceRegisterRequest.Builder.newInstance()
        .setResourceName(RESOURCE)
        .setPluginVersion(GpuPlugin.class.getPackage().getImplementationVersion())
        .build();
  }

  /** The NodeManager asks twice as it starts, and both answers must agree. */
  @Override
  public synchronized Set<Device> getDevices() throws IOException {
    if (inventory == null) {
      Settings settings = new Settings(getConf() == null ? new Configuration(false) : getConf());
      inventory = Inventory.take(Smi.listGpus(), new Driver(settings.root));
      for (Device device : inventory.devices()) {
        if (!device.isHealthy()) {
          failed.add(device.getId());
        }
      }
      helper = Helper.start(settings, inventory.devices());
    }
    return inventory.devices();
  }

  @Override
  public synchronized Set<Device> allocateDevices(
      Set<Device> free, int count, Map<String, String> environment) {
    if (count < 1 || count > free.size()) {
      throw new IllegalArgumentException("cannot choose " + count + " of " + free.size() + " GPUs");
    }
    // Only this variable of the container is read, and the helper gets only a yes or no from it.
    boolean spread =
        environment != null && "SPREAD".equalsIgnoreCase(environment.get(POLICY_VARIABLE));
    Question question = new Question(free, count, spread);
    Answer answer;
    try {
      if (helper == null) {
        throw new IOException("the NodeManager has not listed its GPUs yet");
      }
      answer = helper.ask(question);
    } catch (IOException problem) {
      Set<Device> first = firstFree(free, count);
      LOG.warn(
          "Taking the first free GPUs, {}, whatever their links: {}", first, problem.getMessage());
      return first;
    }
    failed.removeAll(question.free.keySet());
    failed.addAll(answer.failed);
    if (answer.chosen.isEmpty()) {
      // A short set would fail the container too, but only an exception carries the reason to its
      // user.
      throw new YarnRuntimeException(answer.remark);
    }
    // Logs ids, since a Device's first toString costs 20 ms, under the NodeManager's lock.
    LOG.info("Chose GPUs {} for {}: {}", answer.ids, question, answer.remark);
    return answer.chosen;
  }

  /** The choice while the helper is down: the first free GPUs, with failed ones last. */
  private Set<Device> firstFree(Set<Device> free, int count) {
    List<Device> devices = new ArrayList<>(new TreeSet<>(free));
    // The sort is stable, so it only moves the failed GPUs to the end.
    devices.sort(Comparator.comparing(device -> failed.contains(device.getId())));
    return new TreeSet<>(devices.subList(0, Math.min(count, devices.size())));
  }

  /** YARN applies a spec only to Docker containers, and warns of any other. */
  @Override
  public synchronized DeviceRuntimeSpec onDevicesAllocated(
      Set<Device> devices, YarnRuntimeType type) {
    if (type != YarnRuntimeType.RUNTIME_DOCKER || devices.isEmpty()) {
      return null;
    }
    StringJoiner indices = new StringJoiner(",");
    StringJoiner names = new StringJoiner(",");
    for (Device device : new TreeSet<>(devices)) {
      String index = Integer.toString(device.getId());
      indices.add(index);
      names.add(inventory == null ? index : inventory.uuid(device).orElse(index));
    }
    DeviceRuntimeSpec.Builder spec =
        DeviceRuntimeSpec.Builder.newInstance()
            .setContainerRuntime("nvidia")
            .addEnv("NVIDIA_VISIBLE_DEVICES", names.toString())
            .addEnv("TIGHTKNIT_GPUS", indices.toString());
    if (helper != null && helper.isSimulated()) {
      spec.addEnv("TIGHTKNIT_SIMULATED", "1");
    }
    return spec.build();
  }

  /** YARN tells of releases only for Docker, so nothing may depend on them. */
  @Override
  public void onDevicesReleased(Set<Device> devices) {}

  /**
   * Stops the helper. A NodeManager never calls this; there the helper exits when its input ends.
   */
  synchronized void stop() {
    if (helper != null) {
      helper.stop();
    }
  }
}
